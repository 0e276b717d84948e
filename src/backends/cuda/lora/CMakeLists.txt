target_sources(moiety_cuda PRIVATE lora.cu refresh.cu)
