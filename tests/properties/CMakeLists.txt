moiety_add_test_helpers(scenarios
  accuracy.cpp cases.cpp directed.cpp gradient_checks.cpp invariance.cpp layouts.cpp sample.cpp scenario.cpp subject.cpp
  training_step.cpp verdict.cpp)
moiety_add_tests(properties gradients_test.cpp linear_test.cpp properties_test.cpp)
target_link_libraries(test_properties PRIVATE moiety_test_scenarios)
set_tests_properties(properties PROPERTIES COST 100)  # the longest, so it starts first
