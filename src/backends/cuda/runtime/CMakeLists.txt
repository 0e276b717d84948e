target_sources(moiety_cuda PRIVATE api.cpp graphs.cpp host_copy.cpp kernels.cu memory.cpp pieces.cpp runtime.cpp)

list(JOIN MOIETY_CUDA_ARCHITECTURE_LIST ", " architectures)
configure_file(architectures.hpp.in ${PROJECT_BINARY_DIR}/generated/backends/cuda/runtime/architectures.hpp @ONLY)
