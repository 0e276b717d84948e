moiety_add_part(parallel
  call_memory.cpp communicator.cpp compose.cpp handshake.cpp host_agreement.cpp host_kernels.cpp
  peers.cpp placement.cpp reduction.cpp registry.cpp rows.cpp)
