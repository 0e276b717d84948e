moiety_add_tests(cpu backend_test.cpp kernels_test.cpp)
target_link_libraries(test_cpu PRIVATE OpenMP::OpenMP_CXX)

get_target_property(sources moiety_cpu SOURCES)
if(sources MATCHES "avx")
  add_test(NAME cpu_private_symbols
    COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} "-DOBJECTS=$<TARGET_OBJECTS:moiety_cpu>"
      -P ${CMAKE_CURRENT_SOURCE_DIR}/private_symbols.cmake)
endif()
