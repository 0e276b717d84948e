# The Python package: its extension, beside the one libmoiety.so that it shares with the command.
# As a project of its own it builds the extension alone, against the build of moiety that moiety_DIR names.
cmake_minimum_required(VERSION 3.25)
project(moiety_python LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
  endif()
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  find_package(moiety REQUIRED)
  include(../cmake/Unity.cmake)
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_SUPPRESS_WARNINGS native/backward.cpp native/call.cpp native/callbacks.cpp
  native/files.cpp native/module.cpp native/parallel.cpp native/pool.cpp native/views.cpp)
moiety_unite_folders(_native)
target_compile_options(_native PRIVATE -Wall -Wextra -Wno-missing-field-initializers)
target_link_libraries(_native PRIVATE moiety::moiety)
set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)

set(in_package COMPONENT python EXCLUDE_FROM_ALL)
install(TARGETS _native DESTINATION moiety ${in_package})
install(PROGRAMS $<TARGET_FILE:moiety::moiety> DESTINATION moiety/lib ${in_package})
install(PROGRAMS $<TARGET_FILE:moiety::cli> DESTINATION moiety/bin ${in_package})
if(NOT SKBUILD)
  install(DIRECTORY moiety DESTINATION . ${in_package} PATTERN __pycache__ EXCLUDE)
endif()
