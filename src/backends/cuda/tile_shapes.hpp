// The variants of the experts kernel, as the host sees them.
#pragma once

#include <cuda.h>

#include <array>
#include <string_view>

#include "backends/cuda/job.hpp"

namespace moiety::cuda {

enum class Engine {
  kHopper,    // wgmma and TMA
  kPortable,  // mma.sync and cp.async, from sm_80 on
};

/// What a variant does with quantised weights. Every variant takes plain ones.
enum class Quantized { kRefused, kDecoded, kTimesFp8Tokens };

struct TileShape {
  std::string_view name;  // tokens x weight rows
  Engine engine;
  Quantized quantized;
  int tile_rows;
  int groups;       // of four warps that multiply
  int blocks;       // of 64 weight rows, in each group
  int step_slices;  // the most slices of K in a step
  int step_bytes;   // a step has no more slices than fit in this many bytes of weights

  constexpr int weight_rows() const { return 64 * groups * blocks; }
  /// A group that has one block of weights decodes two slices at a time.
  constexpr int fewest_record_slices() const { return quantized == Quantized::kDecoded && blocks == 1 ? 2 : 1; }
};

enum TileShapeIndex {
  k16x64,
  k16x128,
  k96x128,
  k144x256,
  kQ16x64,
  kQ32x128,
  kQ32x256,
  kQ96x128,
  kQ144x256,
  kF16x64,
  kF32x128,
  kF144x128,
  kP32x128,
  kP96x128,
  kP128x256
};

inline constexpr std::array kTileShapes{
    TileShape{"16x64", Engine::kHopper, Quantized::kRefused, 16, 1, 1, 4, 32 << 10},
    TileShape{"16x128", Engine::kHopper, Quantized::kRefused, 16, 2, 1, 4, 32 << 10},
    TileShape{"96x128", Engine::kHopper, Quantized::kRefused, 96, 2, 1, 1, 16 << 10},
    TileShape{"144x256", Engine::kHopper, Quantized::kRefused, 144, 2, 2, 1, 32 << 10},
    TileShape{"q16x64", Engine::kHopper, Quantized::kDecoded, 16, 1, 1, 8, 20 << 10},
    TileShape{"q32x128", Engine::kHopper, Quantized::kDecoded, 32, 2, 1, 4, 36 << 10},
    TileShape{"q32x256", Engine::kHopper, Quantized::kDecoded, 32, 4, 1, 4, 36 << 10},
    TileShape{"q96x128", Engine::kHopper, Quantized::kDecoded, 96, 2, 1, 2, 16 << 10},
    TileShape{"q144x256", Engine::kHopper, Quantized::kDecoded, 144, 2, 2, 1, 32 << 10},
    TileShape{"f16x64", Engine::kHopper, Quantized::kTimesFp8Tokens, 16, 1, 1, 4, 34 << 10},
    TileShape{"f32x128", Engine::kHopper, Quantized::kTimesFp8Tokens, 32, 2, 1, 4, 34 << 10},
    TileShape{"f144x128", Engine::kHopper, Quantized::kTimesFp8Tokens, 144, 2, 1, 1, 17 << 10},
    TileShape{"p32x128", Engine::kPortable, Quantized::kDecoded, 32, 2, 1, 4, 32 << 10},
    TileShape{"p96x128", Engine::kPortable, Quantized::kDecoded, 96, 2, 1, 2, 16 << 10},
    TileShape{"p128x256", Engine::kPortable, Quantized::kRefused, 128, 2, 2, 1, 32 << 10},
};

/// The Hopper kernel's second parameter.
struct WeightMaps {
  CUtensorMap of[kBanks][kPhases];
};

struct ExpertsKernel {
  const void* entry;
  int threads;
  int bytes_before_stages;  // of shared memory
};

/// Each pair is compiled in a file of its own, from instance.cu.in.
template <DType Type, int Shape>
ExpertsKernel experts_kernel();

}  // namespace moiety::cuda
