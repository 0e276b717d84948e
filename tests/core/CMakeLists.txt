moiety_add_tests(core copy_test.cpp numeric_test.cpp views_test.cpp)
