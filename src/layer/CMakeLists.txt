moiety_add_part(layer
  experts.cpp layer.cpp linear.cpp loading.cpp own_workspace.cpp quantize.cpp weight_updates.cpp
  checks/backward_checks.cpp checks/call_checks.cpp checks/linear_checks.cpp checks/setup_checks.cpp
  checks/weight_checks.cpp
  compute/adapted_linear.cpp compute/adapted_runner.cpp compute/backend_registry.cpp compute/backward_pass.cpp
  compute/backward_step.cpp compute/block_backward.cpp compute/chunks.cpp
  compute/expert_chain.cpp compute/fp8_input.cpp compute/layer_rules.cpp compute/layer_state.cpp compute/moe_block.cpp
  compute/sharded_runner.cpp
  distributed/parallel_block.cpp distributed/parallel_call.cpp distributed/parallel_checkpoint.cpp distributed/part.cpp)
set_source_files_properties(distributed/parallel_block.cpp
  PROPERTIES COMPILE_DEFINITIONS MOIETY_VERSION="${PROJECT_VERSION}")
