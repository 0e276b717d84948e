target_sources(moiety_cuda PRIVATE expand.cu shrink.cu update.cpp updater.cpp fused/product.cpp fused/tiling.cpp)
if(TARGET moiety_hopper)
  target_sources(moiety_hopper PRIVATE fused/kernel.cu)
endif()
