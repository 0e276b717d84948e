target_sources(moiety_cuda PRIVATE api.cpp graphs.cpp host_copy.cpp kernels.cu memory.cpp pieces.cpp runtime.cpp)
