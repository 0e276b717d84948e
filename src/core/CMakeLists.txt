moiety_add_part(core device.cpp groups.cpp host_runtime.cpp target.cpp tensor.cpp text.cpp transfer.cpp)
# Every checkpoint passes through these loops, so they are optimised in debug builds too.
set_source_files_properties(host_runtime.cpp PROPERTIES COMPILE_OPTIONS -O3)
