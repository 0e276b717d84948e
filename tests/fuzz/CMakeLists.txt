# A project of its own, since it needs clang and the readers alone. `run` builds it.
if(NOT CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  return()
endif()
cmake_minimum_required(VERSION 3.25)
project(moiety_fuzz LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 20)
set(root ${PROJECT_SOURCE_DIR}/../..)

add_compile_options(-O1 -gline-tables-only -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_compile_definitions(_GLIBCXX_ASSERTIONS PCRE2_CODE_UNIT_WIDTH=8)
add_link_options(-fsanitize=fuzzer,address,undefined)
list(APPEND CMAKE_PREFIX_PATH ${root}/build/packages/usr)  # where the main build unpacks libraries that the system lacks
find_path(FMT_INCLUDE_DIR fmt/format.h REQUIRED)
find_path(PCRE2_INCLUDE_DIR pcre2.h REQUIRED)
find_library(PCRE2_LIBRARY NAMES libpcre2-8.a pcre2-8 REQUIRED)
find_package(nlohmann_json REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${root}/src/core/*.cpp ${root}/src/formats/*.cpp)
list(FILTER sources EXCLUDE REGEX "/core/(fork|threads)\\.cpp$")  # they need OpenMP, so the harness stands in
add_library(readers STATIC ${sources} ${root}/src/backends/cuda/absent.cpp
  ${root}/src/parallel/agreement/host_kernels.cpp harness.cpp)
target_include_directories(readers PUBLIC ${root}/include ${root}/src)
target_include_directories(readers SYSTEM PUBLIC ${FMT_INCLUDE_DIR} ${PCRE2_INCLUDE_DIR})
target_link_libraries(readers PUBLIC nlohmann_json::nlohmann_json ${PCRE2_LIBRARY})

foreach(reader safetensors config adapter)
  add_executable(fuzz_${reader} fuzz_${reader}.cpp)
  target_link_libraries(fuzz_${reader} PRIVATE readers)
endforeach()
