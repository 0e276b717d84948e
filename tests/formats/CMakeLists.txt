moiety_add_test_helpers(drafts drafts.cpp)
moiety_add_tests(formats
  adapter_refusals_test.cpp adapter_test.cpp files_test.cpp inspect_test.cpp model_test.cpp patterns_test.cpp
  adapter_group_test.cpp rewritten_files_test.cpp shards_test.cpp targets_test.cpp writers_test.cpp)
target_link_libraries(test_formats PRIVATE moiety_test_drafts moiety_test_scene)
