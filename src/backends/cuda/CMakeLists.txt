if(NOT MOIETY_CUDA)
  moiety_add_part(cuda absent.cpp)
  return()
endif()

set(MOIETY_CUDA_ARCH_FLAGS "-gencode=arch=compute_90a,code=sm_90a" CACHE INTERNAL "")

moiety_add_part(cuda
  backend.cpp layout.cpp runner.cpp
  plan/long_plan.cu plan/short_plan.cu combine/combine.cu staged/activate.cu staged/spell_out.cu
  packed/operands.cu packed/order.cpp packed/pack.cu packed/weights.cpp
  hopper/launcher.cpp hopper/tile_choice.cpp hopper/weights.cpp)
target_compile_options(moiety_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:${MOIETY_CUDA_ARCH_FLAGS}>)
target_link_libraries(moiety_cuda PRIVATE CUDA::cudart_static)

# One file for each dtype and entry of kTileShapes, so that they compile in parallel.
foreach(type BF16 F16)
  foreach(shape RANGE 9)
    configure_file(hopper/instance.cu.in experts_${type}_${shape}.cu @ONLY)
    target_sources(moiety_cuda PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/experts_${type}_${shape}.cu)
  endforeach()
endforeach()

add_subdirectory(runtime)
add_subdirectory(router)
add_subdirectory(lora)
