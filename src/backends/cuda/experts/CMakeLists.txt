target_sources(moiety_cuda PRIVATE describe.cpp)

add_subdirectory(gemv)
add_subdirectory(grouped)
