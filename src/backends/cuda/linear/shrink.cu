#include "backends/cuda/linear/fragments.cuh"

namespace moiety::cuda {
namespace {

constexpr int kShrinkSteps = kPieceInputs / kWindowWarps / kStep;

// An id leads to its factors through two tables. This fetches their first entries while the ids are still awaited.
__device__ __forceinline__ void prefetch_tables(const SlotDirectory& pool, const Factors* table) {
  if (warp_index() > 0 || lane_index() >= pool.slots) return;
  prefetch_to_l2(pool.entries + lane_index());
  prefetch_to_l2(table + lane_index());
}

// A short batch waits for each piece of A in turn, and that wait is shorter from L2.
__device__ __forceinline__ void prefetch_a(const Factors& factors, int first_rank, int rank, int inputs) {
  constexpr int kRowThreads = kThreads / kUpdateChunkRanks;
  constexpr int kSectorPairValues = 32;
  const int row = first_rank + static_cast<int>(threadIdx.x) / kRowThreads;
  if (row >= rank) return;
  const std::uint16_t* values = row_at(factors.a, row, factors.a_row_stride);
#pragma unroll 1
  for (int first = kPieceInputs + static_cast<int>(threadIdx.x) % kRowThreads * kSectorPairValues; first < inputs;
       first += kRowThreads * kSectorPairValues) {
    prefetch_to_l2(values + first);
  }
}

// Zeros past the row's end. It is not inlined, since unusual layouts need not be fast.
template <DType kType>
__device__ __noinline__ uint4 gather_input(const Row row, int first, int inputs) {
  return narrowed<kType>(load_octet(row, first, inputs));
}

template <DType kType, bool kPacked>
__device__ __forceinline__ uint4 load_input(const UpdateParams& params, int token, int first) {
  if (token == kNone || first >= params.inputs) return {};
  if constexpr (!kPacked) return gather_input<kType>({params.input, token}, first, params.inputs);
  return __ldcg(reinterpret_cast<const uint4*>(row_at(params.input.data, token, params.input.row_stride) + first));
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

// Adds this warp's share of one piece to the sums of one tile and one rank chunk.
template <DType kType, bool kPacked>
__device__ __forceinline__ void multiply_piece(const UpdateParams& params, const int (&tokens)[2],
                                               const Factors& factors, int first_rank, int rank, int piece,
                                               float (&sums)[2][4]) {
  const int first_input = piece * kPieceInputs + warp_index() * kShrinkSteps * kStep + lane_in_row() * 8;
  uint4 x[kShrinkSteps][2];
  uint4 a[kShrinkSteps][2];
#pragma unroll
  for (int step = 0; step < kShrinkSteps; ++step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = first_input + step * kStep;
      x[step][half] = load_input<kType, kPacked>(params, tokens[half], first);
      a[step][half] = load_a<kPacked>(factors, first_rank + 8 * half + lane_row(), rank, first, params.inputs);
    }
  }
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
}

using WarpSums = float[kWindowWarps][kChunkValues];

// Adds the warps' sums in order. Each thread gets one rank of one token.
__device__ __forceinline__ float add_over_warps(const float (&sums)[2][4], WarpSums& of_warps) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int at = (lane_row() + 8 * half) * kUpdateChunkRanks + 8 * n + 2 * lane_in_row();
      *reinterpret_cast<float2*>(&of_warps[warp_index()][at]) = {sums[n][2 * half], sums[n][2 * half + 1]};
    }
  }
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < kWindowWarps; ++warp) sum += of_warps[warp][threadIdx.x];
  return sum;
}

// The grid's x is the output and, unless a block takes them all, the input piece. The warps divide a piece.
template <DType kType, bool kPacked, bool kFinishes>
__global__ void __launch_bounds__(kPacked&& kFinishes ? kThreadsBesideShrink + kThreads : 2 * kThreads, 1)
    shrink_kernel(const __grid_constant__ UpdateParams params) {
  __shared__ Window window;
  // There are two buffers, so a chunk's one barrier also says that the chunk before it has been read.
  __shared__ alignas(8) WarpSums warp_sums[2];
  const int output = static_cast<int>(blockIdx.x) % params.output_count;
  const int first_piece = static_cast<int>(blockIdx.x) / params.output_count;
  const int end_piece = kFinishes ? params.input_pieces : first_piece + 1;
  const Factors* table = params.outputs[output].table;

  prefetch_parameter(params);
  prefetch_tables(params.slots.pool, table);
  window.clear(params.slots.pool);
  wait_for_previous_kernel();
  let_next_kernel_start();  // only now, since the next kernel reads the batch before its own wait
  const int tiles = window.sort(params);

  // Where there are blocks to spare, several share a tile's rank chunks.
  const int sharers = max(1, static_cast<int>(gridDim.y) / max(tiles, 1));
  const int own_tile = static_cast<int>(blockIdx.y) / sharers;
  const Window::Share share = sharers > 1 ? Window::Share{own_tile, min(own_tile + 1, tiles)} : Window::share_of(tiles);

  int buffer = 0;
#pragma unroll 1
  for (int index = share.begin; index < share.end; ++index) {
    const TokenTile tile = window.tiles[index];
    if (tile.slot == kInvalid) continue;
    const Factors factors = table[tile.slot];
    const int rank = params.slots.rank_of(tile.slot, factors.rank);
    const int tokens[] = {window.token_of(tile, lane_row()), window.token_of(tile, lane_row() + 8)};

#pragma unroll 1
    for (int first_rank = static_cast<int>(blockIdx.y) % sharers * kUpdateChunkRanks; first_rank < rank;
         first_rank += sharers * kUpdateChunkRanks, buffer ^= 1) {
      if (kFinishes && gridDim.z == 1) prefetch_a(factors, first_rank, rank, params.inputs);
      float sums[2][4] = {};
#pragma unroll 1
      for (int piece = first_piece; piece < end_piece; ++piece) {
        multiply_piece<kType, kPacked>(params, tokens, factors, first_rank, rank, piece, sums);
      }
      const float sum = add_over_warps(sums, warp_sums[buffer]);
      const int token = window.token_of(tile, static_cast<int>(threadIdx.x) / kUpdateChunkRanks);
      if (token == kNone) continue;
      const int own_rank = first_rank + static_cast<int>(threadIdx.x) % kUpdateChunkRanks;
      if constexpr (kFinishes) {
        store_float(params.shrunk.row(output, token), kType, own_rank, own_rank < rank ? factors.scale * sum : 0);
      } else {
        partial_sum_of(params, output, token, own_rank)[first_piece * kUpdateChunkRanks] = sum;
      }
    }
  }
}

template <bool kFinishes>
UpdateKernel kernel_for(DType dtype, bool packed) {
  if (dtype == DType::kF16)
    return packed ? shrink_kernel<DType::kF16, true, kFinishes> : shrink_kernel<DType::kF16, false, kFinishes>;
  return packed ? shrink_kernel<DType::kBF16, true, kFinishes> : shrink_kernel<DType::kBF16, false, kFinishes>;
}

}  // namespace

void prepare_shrink(DType dtype) {
  for (const bool packed : {false, true}) {
    prefer_shared_memory(kernel_for<false>(dtype, packed), kSharedPercent);
    prefer_max_shared_memory(kernel_for<true>(dtype, packed));
  }
}

void launch_shrink(const UpdateParams& params, const UpdateLaunch& how) {
  const auto kernel = params.shrunk.values != nullptr ? kernel_for<true> : kernel_for<false>;
  launch_over_windows(kernel(how.dtype, how.packed), params, how);
}

}  // namespace moiety::cuda
