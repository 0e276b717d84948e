target_sources(moiety_cuda PRIVATE logits.cu router.cpp score_gradient.cu select.cu)
