#pragma once

#include "backends/cuda/params/packed_tiles.hpp"
#include "core/weight_reader.hpp"

namespace moiety::cuda {

struct Packing {
  WeightReader matrices[2];  // gate and up, or a single matrix twice
  bool paired;
  int experts;
  int features;
  int k;
  DType dtype;
  PackedTiles packed;
  int* exponents;  // [E, 2], scratch
};

/// Fills `packed.data` and `packed.matrix_scales`.
void launch_pack(const Packing& packing, Stream stream);
/// Writes the codes, scales and zero points of `matrices`. Their codes must be zeros, in rows of whole 32-bit words.
void launch_unpack(const Packing& packing, Stream stream);

}  // namespace moiety::cuda
