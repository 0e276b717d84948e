target_sources(moiety_cuda PRIVATE act_order.cpp device_weights.cpp fp8_scales.cu pack.cu packed_weights.cpp
  plain_weights.cpp tensor_map.cpp unpack.cu)
