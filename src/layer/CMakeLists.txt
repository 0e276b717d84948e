moiety_add_part(layer
  adapter_ids.cpp block.cpp call_checks.cpp chunks.cpp context.cpp experts.cpp factor_layout.cpp follow.cpp
  fp8_input.cpp layer.cpp origin.cpp own_workspace.cpp parallel_block.cpp parallel_call.cpp parallel_checkpoint.cpp
  parallel_holdings.cpp part.cpp pool.cpp pool_detail.cpp quantize.cpp registry.cpp setup_checks.cpp sharded_runner.cpp
  stage.cpp swap_lock.cpp tensor_checks.cpp weight_checks.cpp weight_updates.cpp)
target_link_libraries(moiety_layer PRIVATE OpenMP::OpenMP_CXX)
set_source_files_properties(parallel_block.cpp PROPERTIES COMPILE_DEFINITIONS MOIETY_VERSION="${PROJECT_VERSION}")
