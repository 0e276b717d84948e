if(MOIETY_CUDA)
  moiety_add_tests(cuda changes_test.cpp gemv_test.cpp graph_test.cpp lora_test.cpp memory_test.cpp router_test.cpp
    runtime_test.cpp soak_test.cpp streams_test.cpp tile_choice_test.cpp)
  set_source_files_properties(soak_test.cpp PROPERTIES COMPILE_OPTIONS -O3)  # its host code must keep the GPU busy
  # A CUDA runtime of its own, as a host program has.
  target_link_libraries(test_cuda PRIVATE CUDA::cudart_static)
  set_tests_properties(cuda PROPERTIES RUN_SERIAL ON)  # it watches the GPU's free memory
endif()
