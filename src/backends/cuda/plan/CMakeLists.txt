target_sources(moiety_cuda PRIVATE long_plan.cu plan.cpp short_plan.cu)
