moiety_add_tests(bench bench_test.cpp)
