target_sources(moiety_cuda PRIVATE gpu.cpp)
