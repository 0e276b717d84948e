if(NOT MOIETY_CUDA)
  moiety_add_part(cuda absent.cpp)
  return()
endif()

moiety_add_part(cuda
  backend.cpp job_sizes.cpp launcher.cpp layout.cpp plain_weights.cpp runner.cpp tile_choice.cpp
  lone/sizes.cpp plan/long_plan.cu plan/short_plan.cu combine/combine.cu
  staged/activate.cu staged/convert_input.cu staged/expand_ids.cu
  packed/operands.cu packed/order.cpp packed/pack.cu packed/weights.cpp
  hopper/fp8_scales.cu hopper/tensor_map.cpp)
target_compile_options(moiety_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${MOIETY_CUDA_ARCH_FLAGS}>")
target_link_libraries(moiety_cuda PRIVATE CUDA::cudart_static)

list(JOIN MOIETY_CUDA_ARCHITECTURE_LIST ", " architectures)
configure_file(architectures.hpp.in ${PROJECT_BINARY_DIR}/generated/backends/cuda/architectures.hpp @ONLY)

# One file for each dtype and entry of kTileShapes, so that they compile in parallel.
function(moiety_add_experts_kernels engine flags)
  set(sources)
  foreach(type BF16 F16)
    foreach(shape IN LISTS ARGN)
      configure_file(instance.cu.in experts_${type}_${shape}.cu @ONLY)
      list(APPEND sources ${CMAKE_CURRENT_BINARY_DIR}/experts_${type}_${shape}.cu)
    endforeach()
  endforeach()
  moiety_add_part(${engine} ${sources})
  target_compile_options(moiety_${engine} PRIVATE ${flags})
  target_link_libraries(moiety_${engine} PRIVATE CUDA::cudart_static)
endfunction()

moiety_add_experts_kernels(portable "${MOIETY_CUDA_ARCH_FLAGS}" P32x128 P96x128 P128x256)
if(90 IN_LIST MOIETY_CUDA_ARCHITECTURE_LIST)
  moiety_add_experts_kernels(hopper -gencode=arch=compute_90a,code=sm_90a
    16x128 128x128 144x256 Q32x256 Q96x256 Q144x256 F32x128 F144x128)
  target_sources(moiety_hopper PRIVATE lone/finish.cu lone/products.cu)
endif()

add_subdirectory(exchange)
add_subdirectory(runtime)
add_subdirectory(router)
add_subdirectory(lora)
