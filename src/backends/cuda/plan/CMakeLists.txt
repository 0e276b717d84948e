target_sources(moiety_cuda PRIVATE long_plan.cu short_plan.cu)
