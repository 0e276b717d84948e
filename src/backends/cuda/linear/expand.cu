#include "backends/cuda/linear/fragments.cuh"

namespace moiety::cuda {
namespace {

constexpr int kExpandSteps = kPieceColumns / kWindowWarps / kStep;
constexpr int kStepMmas = kStep / 8;

// A warp's sums for one tile. Column n of a step's MMA m is that step's column 8 (n / 2) + 2 m + n % 2, so a lane's
// sums of one row are an octet of adjacent columns.
struct ExpandSums {
  float values[kExpandSteps][kStepMmas][4];

  __device__ __forceinline__ Octet octet(int step, int half) const {
    Octet octet;
#pragma unroll
    for (int i = 0; i < 8; ++i) octet.values[i] = values[step][i / 2][2 * half + i % 2];
    return octet;
  }
  __device__ __forceinline__ void set(int step, int half, const Octet& octet) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[step][i / 2][2 * half + i % 2] = octet.values[i];
  }
};

// A tile's shrunk rows for one rank chunk, in the factors' dtype. Ranks past the adapter's are zeros.
using ShrunkChunk = uint2[kUpdateTileTokens][kUpdateChunkRanks / 4];

// A lane's operands of B for one rank chunk: four ranks of one column, for each MMA.
struct ChunkOfB {
  uint2 operands[kExpandSteps][kStepMmas];

  // In place of a column or of ranks past the end it reads others. Those columns are not stored, and `multiply` clears
  // those ranks.
  __device__ __forceinline__ void load(const Factors& factors, int first_rank, int rank, int warp_column, int columns) {
    const int own_rank = first_rank + 4 * lane_in_row();
    const void* first = static_cast<const std::uint16_t*>(factors.b) + (own_rank < rank ? own_rank : 0);
    const int own_column = warp_column + lane_row() / 2 * 8 + lane_row() % 2;
#pragma unroll
    for (int step = 0; step < kExpandSteps; ++step) {
#pragma unroll
      for (int m = 0; m < kStepMmas; ++m) {
        const int column = min(own_column + step * kStep + 2 * m, columns - 1);
        operands[step][m] = arch::load8_cached(arch::row_address(first, column, 2 * factors.b_row_stride));
      }
    }
  }

  template <DType kType>
  __device__ __forceinline__ void multiply(const ShrunkChunk& shrunk, int ranks_left, ExpandSums& sums) const {
    const uint2 low = shrunk[lane_row()][lane_in_row()];
    const uint2 high = shrunk[lane_row() + 8][lane_in_row()];
    const int own_ranks = ranks_left - 4 * lane_in_row();
    const uint2 mask{keep_first(own_ranks, ~0U), keep_first(own_ranks - 2, ~0U)};
#pragma unroll
    for (int step = 0; step < kExpandSteps; ++step) {
#pragma unroll
      for (int m = 0; m < kStepMmas; ++m) {
        const uint2 bits = operands[step][m];
        arch::mma<kType>(sums.values[step][m], {low.x, high.x, low.y, high.y}, {bits.x & mask.x, bits.y & mask.y});
      }
    }
  }
};

__device__ __forceinline__ float sum_pieces(const float* terms, int pieces) {
  constexpr int kInFlight = 8;
  float sum = 0;
#pragma unroll 1
  for (; pieces > 0; pieces -= kInFlight, terms += kInFlight * kUpdateChunkRanks) {
    float loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) loaded[i] = i < pieces ? __ldcg(terms + i * kUpdateChunkRanks) : 0;
#pragma unroll
    for (const float term : loaded) sum += term;
  }
  return sum;
}

// These two take any dtype and strides. They are not inlined, since unusual layouts need not be fast.
__device__ __noinline__ Octet gather_output(const Row row, int first, int columns) {
  return load_octet(row, first, columns);
}

__device__ __noinline__ void scatter_output(const Strided values, std::int64_t row, int first, int columns,
                                            Octet octet) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i < columns) values.set_value(row, first + i, octet.values[i]);
  }
}

// A lane's octets of a tile's rows in one output.
template <DType kType, bool kPacked>
class OutputOctets {
 public:
  // Packed rows start to load now, and are not needed before `read`.
  __device__ __forceinline__ OutputOctets(const UpdatedOutput& output, int first_token, const int (&tokens)[2],
                                          int column)
      : output_(output), first_token_(first_token), tokens_(tokens), column_(column) {
    for_each([&](int step, int half) {
      bits_[step][half] = kPacked && holds(step, half) ? __ldcg(packed(step, half)) : uint4{};
    });
  }

  __device__ __forceinline__ void read(ExpandSums& sums) const {
    for_each([&](int step, int half) {
      if (kPacked || !holds(step, half)) return sums.set(step, half, widened<kType>(bits_[step][half]));
      sums.set(step, half, gather_output({output_.values, row(half)}, column_ + step * kStep, output_.columns));
    });
  }

  __device__ __forceinline__ void write(const ExpandSums& sums) const {
    for_each([&](int step, int half) {
      if (!holds(step, half)) return;
      if constexpr (kPacked) {
        *packed(step, half) = narrowed<kType>(sums.octet(step, half));
      } else {
        scatter_output(output_.values, row(half), column_ + step * kStep, output_.columns, sums.octet(step, half));
      }
    });
  }

 private:
  template <class Visit>
  static __device__ __forceinline__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * kExpandSteps; ++i) visit(i % kExpandSteps, i / kExpandSteps);
  }
  __device__ __forceinline__ bool holds(int step, int half) const {
    return tokens_[half] != kNone && column_ + step * kStep < output_.columns;
  }
  __device__ __forceinline__ std::int64_t row(int half) const { return first_token_ + tokens_[half]; }
  __device__ __forceinline__ uint4* packed(int step, int half) const {
    auto* first = static_cast<std::uint16_t*>(output_.values.data) + row(half) * output_.values.row_stride + column_;
    return reinterpret_cast<uint4*>(first + step * kStep);
  }

  const UpdatedOutput& output_;
  int first_token_;
  const int (&tokens_)[2];
  int column_;
  uint4 bits_[kExpandSteps][2];
};

// Fills one piece of the rows of tokens with bad ids.
__device__ __forceinline__ void write_nan(const UpdateParams& params, const Window& window, const TokenTile& tile,
                                          const UpdatedOutput& output, int first_column) {
#pragma unroll 1
  for (int i = static_cast<int>(threadIdx.x); i < tile.tokens * kPieceColumns; i += kThreads) {
    const int column = first_column + i % kPieceColumns;
    const int token = params.first_token + window.token_of(tile, i / kPieceColumns);
    if (column < output.columns) output.values.set_value(token, column, NAN);
  }
}

// The grid's x is the piece of an output, whose columns the warps divide.
template <DType kType, bool kPacked>
__global__ void __launch_bounds__(kThreads, kPacked ? 3 : 2)
    expand_kernel(const __grid_constant__ UpdateParams params) {
  __shared__ Window window;
  __shared__ ShrunkChunk shrunk[2];  // two buffers, as for the shrink's sums
  const int piece = static_cast<int>(blockIdx.x);
  int output_index = 0;
  while (output_index + 1 < params.output_count && params.outputs[output_index + 1].first_piece <= piece)
    ++output_index;
  const UpdatedOutput& output = params.outputs[output_index];
  const int first_column = (piece - output.first_piece) * kPieceColumns;
  const int warp_column = first_column + warp_index() * kExpandSteps * kStep;

  let_next_kernel_start();
  // The ids were complete when the shrink let this kernel start. The fence drops any older copy of them from L1.
  __threadfence();
  window.clear(params.slots.pool);
  const Window::Share share = Window::share_of(window.sort(params));

  int buffer = 0;
#pragma unroll 1
  for (int index = share.begin; index < share.end; ++index) {
    const TokenTile tile = window.tiles[index];
    if (tile.slot == kInvalid) {
      wait_for_previous_kernel();
      write_nan(params, window, tile, output, first_column);
      continue;
    }
    const Factors factors = output.table[tile.slot];
    const int rank = params.slots.rank_of(tile.slot, factors.rank);
    if (rank == 0) continue;
    const auto finish_shrink = [&](int first_rank) {
      const int token = window.token_of(tile, static_cast<int>(threadIdx.x) / kUpdateChunkRanks);
      const int own_rank = first_rank + static_cast<int>(threadIdx.x) % kUpdateChunkRanks;
      const int pieces = token != kNone && own_rank < rank ? params.input_pieces : 0;
      const float sum = sum_pieces(partial_sum_of(params, output_index, token, own_rank), pieces);
      buffer ^= 1;
      store_float(shrunk[buffer], kType, threadIdx.x, factors.scale * sum);
      __syncthreads();
    };

    ChunkOfB b;
    b.load(factors, 0, rank, warp_column, output.columns);
    const int tokens[] = {window.token_of(tile, lane_row()), window.token_of(tile, lane_row() + 8)};
    wait_for_previous_kernel();
    const OutputOctets<kType, kPacked> octets(output, params.first_token, tokens, warp_column + 8 * lane_in_row());
    finish_shrink(0);
    ExpandSums sums;
    octets.read(sums);
    b.multiply<kType>(shrunk[buffer], rank, sums);
#pragma unroll 1
    for (int first_rank = kUpdateChunkRanks; first_rank < rank; first_rank += kUpdateChunkRanks) {
      finish_shrink(first_rank);
      b.load(factors, first_rank, rank, warp_column, output.columns);
      b.multiply<kType>(shrunk[buffer], rank - first_rank, sums);
    }
    octets.write(sums);
  }
  wait_for_previous_kernel();  // for a block that had no work
}

UpdateKernel kernel_for(DType dtype, bool packed) {
  if (dtype == DType::kF16) return packed ? expand_kernel<DType::kF16, true> : expand_kernel<DType::kF16, false>;
  return packed ? expand_kernel<DType::kBF16, true> : expand_kernel<DType::kBF16, false>;
}

}  // namespace

void prepare_expand(DType dtype) {
  for (const bool packed : {false, true}) prefer_shared_memory(kernel_for(dtype, packed), kSharedPercent);
}

void launch_expand(const UpdateParams& params, const UpdateLaunch& how) {
  launch_over_windows(kernel_for(how.dtype, how.packed), params, how);
}

}  // namespace moiety::cuda
