moiety_add_tests(c_api c_api_test.cpp errors_test.cpp parallel_test.cpp)
target_link_libraries(test_c_api PRIVATE moiety_test_support)
