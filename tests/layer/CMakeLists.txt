moiety_add_test_helpers(scene scene.cpp)
moiety_add_tests(layer
  allocation_test.cpp backward_test.cpp cases_test.cpp docs_test.cpp errors_test.cpp extending_test.cpp
  isolation_test.cpp layer_test.cpp options_test.cpp pitfalls_test.cpp pool_test.cpp process_test.cpp router_test.cpp
  slabs_test.cpp threads_test.cpp)
target_link_libraries(test_layer PRIVATE moiety_test_scene)
