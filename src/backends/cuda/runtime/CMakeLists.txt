target_sources(moiety_cuda PRIVATE api.cpp)
