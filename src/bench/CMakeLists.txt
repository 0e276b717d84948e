# The benchmark is no part of libmoiety: the command and the benchmark's tests link it.
add_library(moiety_bench STATIC
  batches.cpp bench.cpp check.cpp contenders.cpp costs.cpp floor.cpp gradient_check.cpp host_machine.cpp host_rates.cpp
  linear.cpp packing.cpp plain.cpp quantized.cpp report.cpp standard.cpp timing.cpp traffic.cpp training.cpp
  weight_kind.cpp workload.cpp)
target_link_libraries(moiety_bench PRIVATE moiety moiety_internal OpenMP::OpenMP_CXX)
# The processor's peak does not depend on the build type.
set_source_files_properties(host_rates.cpp PROPERTIES COMPILE_OPTIONS -O2)

if(MOIETY_CUDA)
  target_sources(moiety_bench PRIVATE cublas_product.cpp cuda_machine.cu cuda_rates.cu)
  string(REPLACE _90 _90a flags "${MOIETY_CUDA_ARCH_FLAGS}")  # Hopper's matrix rate needs wgmma
  target_compile_options(moiety_bench PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  # libmoiety hides its CUDA runtime, so the benchmark has its own, as any host program does. The two share the
  # driver's context, streams and memory. A static runtime also lets the command start without a driver.
  target_link_libraries(moiety_bench PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
else()
  target_sources(moiety_bench PRIVATE no_cuda_machine.cpp)
endif()
moiety_unite_folders(moiety_bench)
