find_package(GTest REQUIRED)

# One program for each folder of tests.
function(moiety_add_tests name)
  add_executable(test_${name} ${ARGN})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE moiety moiety_internal GTest::gmock GTest::gtest_main)
  # Optimising GoogleTest's macros takes far longer than running them. The helpers, which compute, are optimised.
  list(FILTER ARGN INCLUDE REGEX "_test\\.cpp$")
  set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS -O0)
  add_test(NAME ${name} COMMAND test_${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(folder IN LISTS folders)
  cmake_path(GET folder PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
