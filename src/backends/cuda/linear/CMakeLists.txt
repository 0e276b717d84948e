target_sources(moiety_cuda PRIVATE kernels.cu updater.cpp)
