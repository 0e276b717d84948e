# libmoiety, and how each folder of src/ adds its part to it.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CUDA_STANDARD 20)
# CMake before 3.25.2 does not know how to ask nvcc for it.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

# What code inside the project compiles with.
add_library(moiety_internal INTERFACE)
target_include_directories(moiety_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/generated)
target_include_directories(moiety_internal SYSTEM INTERFACE $<TARGET_PROPERTY:fmt::fmt,INTERFACE_INCLUDE_DIRECTORIES>)
target_link_libraries(moiety_internal INTERFACE nlohmann_json::nlohmann_json)
target_compile_options(moiety_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;-fno-semantic-interposition>"
  # A multiply and an add are fused only where the code says so, which keeps a token's bits the same in every loop.
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")

add_library(moiety SHARED)
add_library(moiety::moiety ALIAS moiety)
set_target_properties(moiety PROPERTIES LINKER_LANGUAGE CXX)
target_include_directories(moiety PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_options(moiety PRIVATE LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map)

function(moiety_add_part name)
  add_library(moiety_${name} OBJECT ${ARGN})
  target_link_libraries(moiety_${name} PRIVATE moiety_internal)
  target_link_libraries(moiety PRIVATE $<BUILD_INTERFACE:moiety_${name}>)
  moiety_unite_folders(moiety_${name})
endfunction()
