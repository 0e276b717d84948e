moiety_add_tests(c_api backward_test.cpp c_api_test.cpp errors_test.cpp parallel_test.cpp)
