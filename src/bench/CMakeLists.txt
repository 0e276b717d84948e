moiety_add_part(bench batches.cpp bench.cpp check.cpp contenders.cpp costs.cpp floor.cpp host_machine.cpp host_rates.cpp
  packing.cpp quantized.cpp report.cpp standard.cpp timing.cpp traffic.cpp weight_kind.cpp workload.cpp)
target_link_libraries(moiety_bench PRIVATE OpenMP::OpenMP_CXX)
# The processor's peak does not depend on the build type.
set_source_files_properties(host_rates.cpp PROPERTIES COMPILE_OPTIONS -O2)

if(MOIETY_CUDA)
  target_sources(moiety_bench PRIVATE cuda_machine.cu cuda_rates.cu)
  string(REPLACE _90 _90a flags "${MOIETY_CUDA_ARCH_FLAGS}")  # Hopper's matrix rate needs wgmma
  target_compile_options(moiety_bench PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  target_link_libraries(moiety PRIVATE ${CMAKE_DL_LIBS})
else()
  target_sources(moiety_bench PRIVATE no_cuda_machine.cpp)
endif()
