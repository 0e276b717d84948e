target_sources(moiety_cuda PRIVATE activate.cu convert_input.cu expand_ids.cu transform_input.cu)
