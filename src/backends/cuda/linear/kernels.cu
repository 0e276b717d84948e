// Both kernels multiply with mma.sync, straight from global memory. A tile's tokens are the M side, so lane 4 g + q
// holds rows g and g + 8. The MMA's K and N are permuted, on both of its operands alike, so that a lane's values are
// adjacent.
#include "backends/cuda/arch/cached_loads.cuh"
#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/linear/window.cuh"
#include "backends/cuda/lora/low_rank.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = kWindowTokens;
constexpr int kChunkValues = kUpdateTileTokens * kUpdateChunkRanks;
static_assert(kChunkValues == kThreads);  // a thread adds up one rank of one token
constexpr int kStep = 32;                 // inputs or columns: an octet for each of a row's four lanes

__device__ __forceinline__ int lane_row() { return lane_index() / 4; }
__device__ __forceinline__ int lane_in_row() { return lane_index() % 4; }

// Of a word's two values. What lies past a factor's end may be NaN, so it is cleared and never multiplied by zero.
__device__ __forceinline__ unsigned keep_first(int count, unsigned word) {
  return count >= 2 ? word : count == 1 ? word & 0xFFFF : 0;
}

__device__ __forceinline__ const std::uint16_t* row_at(const void* matrix, std::int64_t row, std::int64_t stride) {
  return static_cast<const std::uint16_t*>(matrix) + row * stride;
}

template <DType kType>
__device__ __forceinline__ uint4 narrowed(const Octet& octet) {
  const float* values = octet.values;
  return {arch::pack<kType>(values[0], values[1]), arch::pack<kType>(values[2], values[3]),
          arch::pack<kType>(values[4], values[5]), arch::pack<kType>(values[6], values[7])};
}

// Those of the first input piece. Each further piece follows kUpdateChunkRanks later.
__device__ __forceinline__ float* partial_sum_of(const UpdateParams& params, int output, int token, int rank) {
  const std::int64_t row =
      std::int64_t{rank / kUpdateChunkRanks * params.output_count + output} * params.tokens + token;
  return params.partial_sums + row * params.input_pieces * kUpdateChunkRanks + rank % kUpdateChunkRanks;
}

// An id leads to its factors through two tables. This fetches their first entries while the ids are still awaited.
__device__ __forceinline__ void prefetch_tables(const SlotDirectory& pool, const Factors* table) {
  if (warp_index() > 0 || lane_index() >= pool.slots) return;
  prefetch_to_l2(pool.entries + lane_index());
  prefetch_to_l2(table + lane_index());
}

// ---- The shrink ----

constexpr int kShrinkSteps = kPieceInputs / kWindowWarps / kStep;

// Zeros past the row's end. It is not inlined, since unusual layouts need not be fast.
template <DType kType>
__device__ __noinline__ uint4 gather_input(const Row row, int first, int inputs) {
  return narrowed<kType>(load_octet(row, first, inputs));
}

template <DType kType, bool kPacked>
__device__ __forceinline__ uint4 load_input(const UpdateParams& params, int token, int first) {
  if (token == kNone || first >= params.inputs) return {};
  const std::int64_t row = params.first_token + token;
  if constexpr (!kPacked) return gather_input<kType>({params.input, row}, first, params.inputs);
  return __ldcg(reinterpret_cast<const uint4*>(row_at(params.input.data, row, params.input.row_stride) + first));
}

template <bool kWholeOctets>
__device__ __forceinline__ uint4 load_a(const Factors& factors, int row, int rank, int first, int inputs) {
  if (first >= inputs) return {};
  // In place of a row past the end it reads the last. The expand does not use those sums.
  const std::uint16_t* values = row_at(factors.a, min(row, rank - 1), factors.a_row_stride);
  const uint4 bits = arch::load16_cached(values + first);
  if constexpr (kWholeOctets) return bits;
  const int left = inputs - first;
  return {keep_first(left, bits.x), keep_first(left - 2, bits.y), keep_first(left - 4, bits.z),
          keep_first(left - 6, bits.w)};
}

// The grid's x is the output and the input piece. The warps divide the piece, and their sums are added in order.
template <DType kType, bool kPacked>
__global__ void __launch_bounds__(kThreads, 2) shrink_kernel(const __grid_constant__ UpdateParams params) {
  __shared__ Window window;
  // There are two buffers, so a chunk's one barrier also says that the chunk before it has been read.
  __shared__ alignas(8) float warp_sums[2][kWindowWarps][kChunkValues];
  const int output = static_cast<int>(blockIdx.x) % params.output_count;
  const int piece = static_cast<int>(blockIdx.x) / params.output_count;
  const Factors* table = params.outputs[output].table;
  const int first_input = piece * kPieceInputs + warp_index() * kShrinkSteps * kStep + lane_in_row() * 8;

  prefetch_parameter(params);
  prefetch_tables(params.slots.pool, table);
  window.clear(params.slots.pool);
  wait_for_previous_kernel();
  let_next_kernel_start();  // only now, since the expand reads the ids before its own wait
  const Window::Share share = window.sort(params);

  int buffer = 0;
#pragma unroll 1
  for (int index = share.begin; index < share.end; ++index) {
    const TokenTile tile = window.tiles[index];
    if (tile.slot == kInvalid) continue;
    const Factors factors = table[tile.slot];
    uint4 x[kShrinkSteps][2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = window.token_of(tile, lane_row() + 8 * half);
#pragma unroll
      for (int step = 0; step < kShrinkSteps; ++step) {
        x[step][half] = load_input<kType, kPacked>(params, token, first_input + step * kStep);
      }
    }
    const int rank = params.slots.rank_of(tile.slot, factors.rank);

#pragma unroll 1
    for (int first_rank = 0; first_rank < rank; first_rank += kUpdateChunkRanks, buffer ^= 1) {
      uint4 a[kShrinkSteps][2];
#pragma unroll
      for (int step = 0; step < kShrinkSteps; ++step) {
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          a[step][n] = load_a<kPacked>(factors, first_rank + 8 * n + lane_row(), rank, first_input + step * kStep,
                                       params.inputs);
        }
      }
      float sums[2][4] = {};
#pragma unroll
      for (int step = 0; step < kShrinkSteps; ++step) {
        const uint4 low = x[step][0];
        const uint4 high = x[step][1];
#pragma unroll
        for (int n = 0; n < 2; ++n) {
          arch::mma<kType>(sums[n], {low.x, high.x, low.y, high.y}, {a[step][n].x, a[step][n].y});
          arch::mma<kType>(sums[n], {low.z, high.z, low.w, high.w}, {a[step][n].z, a[step][n].w});
        }
      }
#pragma unroll
      for (int n = 0; n < 2; ++n) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int at = (lane_row() + 8 * half) * kUpdateChunkRanks + 8 * n + 2 * lane_in_row();
          *reinterpret_cast<float2*>(&warp_sums[buffer][warp_index()][at]) = {sums[n][2 * half], sums[n][2 * half + 1]};
        }
      }
      __syncthreads();

      const int token = window.token_of(tile, static_cast<int>(threadIdx.x) / kUpdateChunkRanks);
      if (token == kNone) continue;
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWindowWarps; ++warp) sum += warp_sums[buffer][warp][threadIdx.x];
      const int own_rank = first_rank + static_cast<int>(threadIdx.x) % kUpdateChunkRanks;
      partial_sum_of(params, output, token, own_rank)[piece * kUpdateChunkRanks] = sum;
    }
  }
}

// ---- The expand ----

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
  const Window::Share share = window.sort(params);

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

using Kernel = void (*)(UpdateParams);

struct Kernels {
  Kernel shrink;
  Kernel expand;
};

template <DType kType>
Kernels kernels_of(bool packed) {
  if (packed) return {shrink_kernel<kType, true>, expand_kernel<kType, true>};
  return {shrink_kernel<kType, false>, expand_kernel<kType, false>};
}

Kernels kernels_for(DType dtype, bool packed) {
  return dtype == DType::kF16 ? kernels_of<DType::kF16>(packed) : kernels_of<DType::kBF16>(packed);
}

void launch_over_windows(Kernel kernel, const UpdateParams& params, const UpdateLaunch& how) {
  const dim3 grid(how.pieces, how.shares, ceil_div(params.tokens, kWindowTokens));
  launch(kernel, {grid, kThreads}, how.stream, params);
}

}  // namespace

void prepare_update_kernels(DType dtype, int shared_percent) {
  for (const bool packed : {false, true}) {
    const auto [shrink, expand] = kernels_for(dtype, packed);
    for (const Kernel kernel : {shrink, expand}) {
      check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributePreferredSharedMemoryCarveout,
                                 shared_percent),
            "choose a kernel's share of L1");
    }
  }
}

void launch_shrink(const UpdateParams& params, const UpdateLaunch& how) {
  launch_over_windows(kernels_for(how.dtype, how.packed).shrink, params, how);
}

void launch_expand(const UpdateParams& params, const UpdateLaunch& how) {
  launch_over_windows(kernels_for(how.dtype, how.packed).expand, params, how);
}

}  // namespace moiety::cuda
