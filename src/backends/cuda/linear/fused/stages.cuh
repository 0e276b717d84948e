// What the producers and the consumers of the fused product share: the order of the tiles, and the ring of stages.
#pragma once

#include "backends/cuda/gemm/pipeline.cuh"
#include "backends/cuda/linear/fused/params.hpp"

namespace moiety::cuda {

inline constexpr int kProducerWarps = 4;
inline constexpr int kProducerThreads = kProducerWarps * kWarpSize;

struct OutputTile {
  int output;
  int first_token;
  int first_column;
};

/// Calls visit(tile) for each of this block's. The blocks that run at one time cover a patch that is about square, so
/// that both operands stay in L2.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const ProductParams& params, Visit visit) {
  constexpr unsigned kPatchTokenTiles = 16;
  const Tiling& tiling = params.tiling;
  const unsigned band = kPatchTokenTiles * tiling.parts;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < tiling.token_tiles * tiling.parts; index += gridDim.x) {
    const unsigned top = index / band * kPatchTokenTiles;
    const unsigned height = min(kPatchTokenTiles, tiling.token_tiles - top);
    const int part = static_cast<int>(index % band / height);
    int output = 0;
    while (output + 1 < params.output_count && params.outputs[output + 1].first_part <= part) ++output;
    visit(OutputTile{output, static_cast<int>(top + index % band % height) * tiling.tile.tokens,
                     (part - params.outputs[output].first_part) * tiling.tile.columns});
  }
}

/// What a stage holds. The consumers learn the length of a tile's expand from these alone.
struct alignas(4) StageLabel {
  std::int8_t k_tiles;
  bool ends_tile;
  bool needs_fence;  // it was filled by cp.async, which wgmma sees only after a proxy fence
};

struct StageRing {
  /// The arrivals that fill a stage: each producer thread's after its cp.async, and each warp's after its stores.
  static constexpr int kFillers = kProducerThreads + kProducerWarps;

  RingBarriers<kMostProductStages> barriers;
  StageLabel labels[kMostProductStages];
};

/// A thread's position in the ring. A stage holds its k-tiles of tokens, and then those of weights.
class StageCursor {
 public:
  __device__ __forceinline__ StageCursor(const Tiling& tiling, StageRing& ring, std::uint32_t memory)
      : tiling_(tiling), ring_(ring), memory_(memory) {}

  __device__ __forceinline__ int token_pitch() const { return tiling_.tile.tokens * kSmemRowBytes; }
  __device__ __forceinline__ int weight_pitch() const { return tiling_.tile.columns * kSmemRowBytes; }
  __device__ __forceinline__ std::uint32_t tokens(int k_tile) const {
    return memory_ + index_ * tiling_.stage_bytes + k_tile * token_pitch();
  }
  __device__ __forceinline__ std::uint32_t weights(int k_tile) const {
    return tokens(tiling_.stage_k_tiles) + k_tile * weight_pitch();
  }

  __device__ __forceinline__ StageLabel& label() const { return ring_.labels[index_]; }
  __device__ __forceinline__ arch::Barrier& full() const { return ring_.barriers.full[index_]; }
  __device__ __forceinline__ arch::Barrier& empty() const { return ring_.barriers.empty[index_]; }
  __device__ __forceinline__ void wait_until_full() const { full().wait(parity_); }
  __device__ __forceinline__ void wait_until_empty() const { empty().wait(parity_ ^ 1); }

  __device__ __forceinline__ void advance() {
    if (++index_ < tiling_.stages) return;
    index_ = 0;
    parity_ ^= 1;
  }
  __device__ __forceinline__ void skip(int stages) {
    parity_ ^= (index_ + stages) / tiling_.stages % 2;
    index_ = (index_ + stages) % tiling_.stages;
  }

 private:
  const Tiling& tiling_;
  StageRing& ring_;
  std::uint32_t memory_;
  int index_ = 0;
  int parity_ = 0;
};

}  // namespace moiety::cuda
