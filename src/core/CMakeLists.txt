moiety_add_part(core device.cpp fingerprint.cpp fork.cpp group_state.cpp groups.cpp host_runtime.cpp names.cpp
  tensor.cpp tensor_checks.cpp text.cpp threads.cpp transfer.cpp)
target_link_libraries(moiety_core PRIVATE OpenMP::OpenMP_CXX)
# Every checkpoint passes through these loops, so they are optimised in debug builds too.
set_source_files_properties(host_runtime.cpp threads.cpp PROPERTIES COMPILE_OPTIONS -O3)
# It includes {fmt} with the implementation, and the others without.
set_source_files_properties(text.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
