target_sources(moiety_cuda PRIVATE logits.cu router.cpp select.cu)
