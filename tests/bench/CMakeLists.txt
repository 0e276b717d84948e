moiety_add_tests(bench bench_test.cpp)
target_link_libraries(test_bench PRIVATE moiety_bench)
