// The two kernels of `Linear::add_update`. A block of either sorts a window of consecutive tokens into tiles of one
// adapter each (window.cuh), and takes a share of those tiles, for one piece of the input or of an output:
//
//   shrink   partial sums = A x, over one piece of the input, for one output
//   expand   one piece of an output += B (scale * the partial sums, added in order)
//
// The fused product uses the shrink alone. A block then takes every piece, and finishes the shrunk rows itself.
//
// The pieces have fixed sizes and a tile's rows do not mix, so a token's bits depend on neither its batch nor the grid.
#pragma once

#include "core/linear_runner.hpp"

namespace moiety::cuda {

inline constexpr int kWindowTokens = 256;  // one for each thread of a block
inline constexpr int kUpdateTileTokens = 16;
inline constexpr int kUpdateChunkRanks = 16;
inline constexpr int kPieceInputs = 1024;
inline constexpr int kPieceColumns = 512;

/// An SM has the registers for a block of the shrink and another kernel's block of this size, if both are compiled
/// for the sum of their threads.
inline constexpr int kThreadsBesideShrink = 384;

/// scale * A x in the factors' dtype, as [outputs, tokens, pitch]. A token's last rank chunk ends in zeros.
struct ShrunkRows {
  std::uint16_t* values;
  int tokens;
  int pitch;

  MOIETY_HOST_DEVICE std::uint16_t* row(int output, int token) const {
    return values + (std::int64_t{output} * tokens + token) * pitch;
  }
};

struct UpdatedOutput {
  Strided values;
  const Factors* table;
  int columns;
  int first_piece;  // among the pieces of all outputs
};

struct UpdateParams {
  SlotLookup slots;
  Strided input;        // of this call's tokens alone
  float* partial_sums;  // [rank chunks, outputs, tokens, input_pieces, kUpdateChunkRanks]
  ShrunkRows shrunk;    // in their place, for the fused product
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

/// The fields that are the same for every call.
UpdateParams describe_update(const LinearProblem& problem);
/// Adds those of the call, bar its input, outputs and workspace.
void describe_tokens(const LinearCall& call, UpdateParams& params);
/// Whether the rows have that dtype, and are whole runs of 16 aligned bytes.
bool is_packed(const TensorView& rows, DType dtype);
/// Makes as many shares as give about `blocks` in all.
UpdateLaunch launch_for(const LinearCall& call, DType dtype, bool packed, int pieces, int blocks);

/// On the current device, before any launch there.
void prepare_shrink(DType dtype);
void prepare_expand(DType dtype);
void launch_shrink(const UpdateParams& params, const UpdateLaunch& how);
/// The previous kernel in the stream must be the shrink.
void launch_expand(const UpdateParams& params, const UpdateLaunch& how);

}  // namespace moiety::cuda
