# Against an installed moiety:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.25)
project(moiety_examples LANGUAGES C CXX)

find_package(moiety 0.1 REQUIRED)

add_executable(layer_c layer.c)
add_executable(layer_cpp layer.cpp)
add_executable(hooks hooks.cpp)
add_executable(backend backend.cpp)
foreach(example layer_c layer_cpp hooks backend)
  target_link_libraries(${example} PRIVATE moiety::moiety)
endforeach()
