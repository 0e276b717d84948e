// The Hopper experts kernel, as the host sees it.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "backends/cuda/job.hpp"

namespace moiety::cuda {

struct TileShape {
  std::string_view name;  // tokens x weight rows
  int tile_rows;
  int groups;  // warpgroups that multiply
  int blocks;  // of 64 weight rows, in each warpgroup
  int slices;  // of K, in each step
  int stages;
  int record_slices = 0;    // the most of quantised weights in a step; 0 if it takes none
  int record_bytes = 0;     // a stage's room for those
  bool fp8_tokens = false;  // its quantised products are FP8 by FP8, and not decoded

  constexpr int weight_rows() const { return 64 * groups * blocks; }
  constexpr int weight_bytes() const { return std::max(slices * weight_rows() * kSliceDepth * 2, record_bytes); }
  constexpr int strips_per_shrink() const { return 4 * std::min(groups, 2); }
};

enum TileShapeIndex {
  k16x64,
  k16x128,
  k96x128,
  k144x256,
  kQ32x128,
  kQ32x256,
  kQ96x128,
  kQ144x256,
  kF32x128,
  kF144x128
};

inline constexpr std::array kTileShapes{
    TileShape{"16x64", 16, 1, 1, 2, 10},
    TileShape{"16x128", 16, 2, 1, 2, 5},
    TileShape{"96x128", 96, 2, 1, 1, 7},
    TileShape{"144x256", 144, 2, 2, 1, 4},
    TileShape{"q32x128", 32, 2, 1, 1, 6, 4, 19 << 10},
    TileShape{"q32x256", 32, 4, 1, 1, 4, 2, 35 << 10},
    TileShape{"q96x128", 96, 2, 1, 1, 5, 2, 18 << 10},
    TileShape{"q144x256", 144, 2, 2, 1, 4, 1, 19 << 10},
    TileShape{"f32x128", 32, 2, 1, 2, 5, 4, 33 << 10, true},
    TileShape{"f144x128", 144, 2, 1, 1, 6, 2, 17 << 10, true},
};

struct WeightMaps {
  CUtensorMap of[kBanks][kPhases];
};

struct ExpertsKernel {
  void (*entry)(Job, WeightMaps);
  int threads;
  std::size_t shared_bytes;
};

/// Each pair is compiled in a file of its own, from instance.cu.in.
template <DType Type, int Shape>
ExpertsKernel experts_kernel();

}  // namespace moiety::cuda
