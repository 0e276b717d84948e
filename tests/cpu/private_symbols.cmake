# Fails if an object compiled with wide -m flags defines code that the linker may share with the rest of the library,
# where a narrower processor would then run it.
list(FILTER OBJECTS INCLUDE REGEX "kernels/a[mv]x")
if(NOT OBJECTS)
  message(FATAL_ERROR "no objects to check")
endif()
execute_process(COMMAND ${NM} --defined-only --extern-only --demangle ${OBJECTS}
  OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9a-f]+ [TWi] [^\n]*" shared "${symbols}")
if(shared)
  message(FATAL_ERROR "wide code with external linkage: ${shared}")
endif()
