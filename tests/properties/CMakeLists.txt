moiety_add_tests(properties accuracy.cpp directed.cpp invariance.cpp layouts.cpp linear_test.cpp properties_test.cpp
  sample.cpp scenario.cpp subject.cpp verdict.cpp)
target_link_libraries(test_properties PRIVATE moiety_test_support)
set_tests_properties(properties PROPERTIES COST 100)  # the longest, so it starts first
