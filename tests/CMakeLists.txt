find_package(GTest REQUIRED)

# One program for each folder of tests. Optimising GoogleTest's macros takes far longer than running them.
function(moiety_add_tests name)
  add_executable(test_${name} ${ARGN})
  moiety_unite_folders(test_${name})
  target_compile_options(test_${name} PRIVATE -O0)
  target_link_libraries(test_${name} PRIVATE moiety_test_support GTest::gmock GTest::gtest_main)
  add_test(NAME ${name} COMMAND test_${name} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

# A library of the tests' helpers. They compute, so they are optimised.
function(moiety_add_test_helpers name)
  add_library(moiety_test_${name} STATIC ${ARGN})
  moiety_unite_folders(moiety_test_${name})
  target_link_libraries(moiety_test_${name} PUBLIC moiety_test_support GTest::gtest)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(folder IN LISTS folders)
  cmake_path(GET folder PARENT_PATH folder)
  add_subdirectory(${folder})
endforeach()
