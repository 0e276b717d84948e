if(MOIETY_CUDA)
  moiety_add_tests(cuda graph_test.cpp lora_test.cpp memory_test.cpp router_test.cpp runtime_test.cpp soak_test.cpp
    streams_test.cpp)
  # A CUDA runtime of its own, as a host program has.
  target_link_libraries(test_cuda PRIVATE moiety_test_support CUDA::cudart_static)
endif()
