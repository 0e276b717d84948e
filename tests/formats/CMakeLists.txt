moiety_add_tests(formats
  adapter_refusals_test.cpp adapter_test.cpp drafts.cpp files_test.cpp inspect_test.cpp model_test.cpp patterns_test.cpp
  adapter_group_test.cpp rewritten_files_test.cpp shards_test.cpp targets_test.cpp writers_test.cpp
  ../layer/scene.cpp)
target_link_libraries(test_formats PRIVATE moiety_test_support)
