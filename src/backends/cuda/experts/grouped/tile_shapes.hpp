// The variants of the grouped kernel, as the host sees them. Narrow tiles serve decode, and wide ones prefill.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/params/gpu.hpp"

namespace moiety::cuda {

/// What a variant does with quantised weights. Every variant takes plain ones.
enum class Quantized { kRefused, kDequantized, kTimesFp8Tokens };

struct TileShape {
  std::string_view name;  // the most tokens x the most weight rows
  Engine engine;
  Quantized quantized;
  int tile_rows;
  int warpgroups;  // of consumers
  int m_tiles;     // of 64 weight rows, in each warpgroup
  int stage_kb;
  bool transposed = false;  // for a backward pass: it multiplies by W^T, shrinks by B^T and expands by A^T

  constexpr int warpgroup_rows() const { return 64 * m_tiles; }
  constexpr int weight_rows() const { return 64 * warpgroups * m_tiles; }
  /// How many k-tiles a warpgroup dequantises at a time: two, if the tile is narrow enough to leave the registers.
  constexpr int k_tiles_at_once() const {
    return quantized == Quantized::kDequantized && m_tiles == 1 && tile_rows <= 32 ? 2 : 1;
  }
};

enum TileShapeIndex {
  k16x128,
  k128x128,
  k144x256,
  kQ32x256,
  kQ96x256,
  kQ144x256,
  kF32x128,
  kF144x128,
  kF128x256,
  kP32x128,
  kP96x128,
  kP128x256,
  kT144x256,
  kTP96x128,
  kTP128x256
};

inline constexpr std::array kTileShapes{
    TileShape{"16x128", Engine::kHopper, Quantized::kRefused, 16, 2, 1, 40},
    TileShape{"128x128", Engine::kHopper, Quantized::kRefused, 128, 2, 1, 40},
    TileShape{"144x256", Engine::kHopper, Quantized::kRefused, 144, 2, 2, 50},
    TileShape{"q32x256", Engine::kHopper, Quantized::kDequantized, 32, 4, 1, 50},
    TileShape{"q96x256", Engine::kHopper, Quantized::kDequantized, 96, 4, 1, 44},
    TileShape{"q144x256", Engine::kHopper, Quantized::kDequantized, 144, 2, 2, 50},
    TileShape{"f32x128", Engine::kHopper, Quantized::kTimesFp8Tokens, 32, 2, 1, 41},
    TileShape{"f144x128", Engine::kHopper, Quantized::kTimesFp8Tokens, 144, 2, 1, 50},
    TileShape{"f128x256", Engine::kHopper, Quantized::kTimesFp8Tokens, 128, 2, 2, 48},
    TileShape{"p32x128", Engine::kPortable, Quantized::kDequantized, 32, 2, 1, 34},
    TileShape{"p96x128", Engine::kPortable, Quantized::kDequantized, 96, 2, 1, 34},
    TileShape{"p128x256", Engine::kPortable, Quantized::kRefused, 128, 2, 2, 48},
    TileShape{"t144x256", Engine::kHopper, Quantized::kRefused, 144, 2, 2, 50, true},
    TileShape{"tp96x128", Engine::kPortable, Quantized::kRefused, 96, 2, 1, 34, true},
    TileShape{"tp128x256", Engine::kPortable, Quantized::kRefused, 128, 2, 2, 48, true},
};

static_assert(std::ranges::max(kTileShapes, {}, &TileShape::tile_rows).tile_rows == kMaxTileRows);

struct GroupedKernel {
  const void* entry;
  int threads;
  int bytes_before_stages;  // of shared memory
};

/// Each type and shape is compiled in a file of its own, from instance.cu.in.
template <DType Type, int Shape>
GroupedKernel grouped_kernel();

}  // namespace moiety::cuda
