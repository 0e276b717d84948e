#pragma once

#include "backends/cuda/arch/wgmma.cuh"
#include "backends/cuda/gemm/pipeline.cuh"

namespace moiety::cuda {

/// wgmma's descriptors of a stage's first k-tile. Moving on to another stage takes one multiplication.
class StageDescriptors {
 public:
  template <class Shape>
  __device__ __forceinline__ StageDescriptors(const Pipeline<Shape>& pipeline, int weight_offset, int token_pitch)
      : weights_(arch::descriptor(pipeline.weights() - pipeline.offset() + weight_offset)),
        tokens_(arch::descriptor(pipeline.tokens(0, token_pitch) - pipeline.offset())) {
    follow(pipeline);
  }

  template <class Shape>
  __device__ __forceinline__ void follow(const Pipeline<Shape>& pipeline) {
    offset_ = pipeline.offset() / 16;
  }
  template <bool Transposed = false>
  __device__ __forceinline__ std::uint64_t weights(int rows, int mma_k) const {
    return moved(weights_, arch::weight_offset<Transposed>(rows, mma_k));
  }
  __device__ __forceinline__ std::uint64_t tokens(int mma_k) const {
    return moved(tokens_, arch::descriptor_offset(0, mma_k));
  }

 private:
  // An address never carries into the descriptor's high half.
  __device__ __forceinline__ std::uint64_t moved(std::uint64_t first, int by) const {
    const std::uint32_t low = static_cast<std::uint32_t>(first) + offset_ + by;
    return arch::descriptor(0) >> 32 << 32 | low;
  }

  const std::uint64_t weights_;
  const std::uint64_t tokens_;
  std::uint32_t offset_;
};

}  // namespace moiety::cuda
