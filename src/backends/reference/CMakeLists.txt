moiety_add_part(reference backend.cpp backward.cpp router.cpp runner.cpp updater.cpp)
target_link_libraries(moiety_reference PRIVATE OpenMP::OpenMP_CXX)
# Every other back end is tested against these loops, so they are optimised in debug builds too.
target_compile_options(moiety_reference PRIVATE $<$<NOT:$<CONFIG:Release>>:-O2>)
