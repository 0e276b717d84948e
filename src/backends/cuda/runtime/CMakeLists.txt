target_sources(moiety_cuda PRIVATE api.cpp host_copy.cpp kernels.cu memory.cpp pieces.cpp runtime.cpp)
