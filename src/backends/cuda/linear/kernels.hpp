// The two kernels of `Linear::add_update`. A block of either sorts a window of consecutive tokens into tiles of one
// adapter each (window.cuh), and takes a share of those tiles, for one piece of the input or of an output:
//
//   shrink   partial sums = A x, over one piece of the input, for one output
//   expand   one piece of an output += B (scale * the partial sums, added in order)
//
// The pieces have fixed sizes and a tile's rows do not mix, so a token's bits depend on neither its batch nor the grid.
#pragma once

#include "core/updater.hpp"

namespace moiety::cuda {

inline constexpr int kWindowTokens = 256;  // one for each thread of a block
inline constexpr int kUpdateTileTokens = 16;
inline constexpr int kUpdateChunkRanks = 16;
inline constexpr int kPieceInputs = 1024;
inline constexpr int kPieceColumns = 512;

struct UpdatedOutput {
  Strided values;
  const Factors* table;
  int columns;
  int first_piece;  // among the pieces of all outputs
};

struct UpdateParams {
  SlotLookup slots;
  Strided input;
  float* partial_sums;  // [rank chunks, outputs, tokens, input_pieces, kUpdateChunkRanks]
  FaultFlags* faults;
  int first_token;
  int tokens;
  int inputs;
  int input_pieces;
  int output_count;
  UpdatedOutput outputs[kMaxOutputs];
};

struct UpdateLaunch {
  DType dtype;  // of the factors
  bool packed;  // the rows of the input, or of every output, have that dtype and are whole runs of 16 aligned bytes
  int pieces;   // of all outputs
  int shares;   // how many blocks divide a window's tiles
  Stream stream;
};

/// On the current device, before any launch there. Gives both kernels one split of L1 and shared memory, so that an SM
/// can hold blocks of both.
void prepare_update_kernels(DType dtype, int shared_percent);
void launch_shrink(const UpdateParams& params, const UpdateLaunch& how);
/// The previous kernel in the stream must be the shrink.
void launch_expand(const UpdateParams& params, const UpdateLaunch& how);

}  // namespace moiety::cuda
