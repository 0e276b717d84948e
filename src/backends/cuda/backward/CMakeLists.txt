target_sources(moiety_cuda PRIVATE dense.cpp dequantize.cu factor_jobs.cpp factors.cu frozen_weights.cpp
  layout.cpp order.cu pass.cpp products.cpp routing_weights.cu)
