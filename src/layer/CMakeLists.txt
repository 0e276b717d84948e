moiety_add_part(layer
  block.cpp call_checks.cpp chunks.cpp context.cpp experts.cpp factor_layout.cpp fp8_input.cpp layer.cpp parallel_block.cpp parallel_call.cpp
  pool.cpp
  quantize.cpp registry.cpp setup_checks.cpp stage.cpp swap_lock.cpp tensor_checks.cpp weight_checks.cpp)
target_sources(moiety_layer PRIVATE part.cpp sharded_runner.cpp)
target_link_libraries(moiety_layer PRIVATE OpenMP::OpenMP_CXX)
set_source_files_properties(parallel_block.cpp PROPERTIES COMPILE_DEFINITIONS MOIETY_VERSION="${PROJECT_VERSION}")
