#pragma once

#include <cuda.h>

#include "backends/cuda/linear/fused/tiling.hpp"
#include "backends/cuda/linear/update.hpp"

namespace moiety::cuda {

/// The box of the wide kernel's stores: a warp's tokens, by one k-tile's worth of columns.
inline constexpr int kStoreTokens = 16;

struct ProductOutput {
  Strided values;  // of this call's tokens alone
  Strided bias;    // optional
  const Factors* table;
  int columns;
  int first_part;  // among the parts of all outputs
  bool packed;
};

struct ProductParams {
  Tiling tiling;
  int tokens;
  int k_tiles;
  int output_count;
  bool adapts;  // whether the batch names adapters. The previous kernel is then the shrink
  int first_token;
  SlotLookup slots;
  ShrunkRows shrunk;
  FaultFlags* faults;
  ProductOutput outputs[kMaxOutputs];
};

struct OperandMaps {
  CUtensorMap input;
  CUtensorMap weights[kMaxOutputs];
};

struct OutputMaps {
  CUtensorMap of[kMaxOutputs];
};

/// On the current device, before any launch there.
void prepare_product(DType dtype, int shared_bytes);
/// Only a wide tile needs `outputs`.
void launch_product(DType dtype, const ProductParams& params, const OperandMaps& operands, const OutputMaps& outputs,
                    int blocks, Stream stream);

}  // namespace moiety::cuda
