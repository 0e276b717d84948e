moiety_add_part(parallel
  call_memory.cpp communicator.cpp
  agreement/handshake.cpp agreement/host_kernels.cpp agreement/peers.cpp
  dispatch/compose.cpp dispatch/host_kernels.cpp dispatch/placement.cpp dispatch/reduction.cpp dispatch/registry.cpp
  dispatch/rows.cpp)
