moiety_add_tests(core copy_test.cpp numeric_test.cpp views_test.cpp)
target_link_libraries(test_core PRIVATE moiety_test_support)
