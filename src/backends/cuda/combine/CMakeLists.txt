target_sources(moiety_cuda PRIVATE combine.cu)
