target_sources(moiety_cuda PRIVATE path.cpp work_sizes.cpp)
if(TARGET moiety_hopper)
  target_sources(moiety_hopper PRIVATE finish.cu kernel.cu)
endif()
