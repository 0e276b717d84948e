add_library(moiety_test_support STATIC compare.cpp problems.cpp quantized.cpp rig.cpp tensors.cpp)
moiety_unite_folders(moiety_test_support)
target_include_directories(moiety_test_support PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(moiety_test_support PUBLIC moiety moiety_internal)
