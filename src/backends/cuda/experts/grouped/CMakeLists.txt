target_sources(moiety_cuda PRIVATE launcher.cpp layout.cpp path.cpp tile_choice.cpp work_sizes.cpp)

# One file for each dtype and entry of kTileShapes, so that they compile in parallel.
function(moiety_add_grouped_kernels target architecture)
  foreach(type BF16 F16)
    foreach(shape IN LISTS ARGN)
      configure_file(instance.cu.in grouped_${type}_${shape}.cu @ONLY)
      target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/grouped_${type}_${shape}.cu)
    endforeach()
  endforeach()
endfunction()

moiety_add_grouped_kernels(moiety_cuda sm80 P32x128 P96x128 P128x256 TP96x128 TP128x256)
if(TARGET moiety_hopper)
  moiety_add_grouped_kernels(moiety_hopper sm90 16x128 128x128 144x256 Q32x256 Q96x256 Q144x256 F32x128 F144x128
                             F128x256 T144x256)
endif()
