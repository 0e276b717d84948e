// What the long plan and the short plan both read and write.
#pragma once

#include "backends/cuda/params/checked_slots.cuh"
#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// How many rank chunks an adapter has on each of a GEMM's matrices.
struct RankChunkCounts {
  int first = 0;
  int second = 0;
  bool both = false;  // the two matrices share A, so the first's chunks serve the second too

  __device__ int total() const { return first + second; }
  __device__ RankChunk rank_chunk(int index, int slot, int low, int high) const {
    const bool of_second = index >= first;
    return {static_cast<std::int16_t>(slot), static_cast<std::uint8_t>(both ? 3 : 1 + of_second),
            static_cast<std::uint8_t>(of_second ? index - first : index), static_cast<std::int16_t>(low),
            static_cast<std::int16_t>(high)};
  }
};

__device__ __forceinline__ RankChunkCounts count_rank_chunks(const ExpertsParams& params, bool paired, int slot,
                                                             const Factors& first, const Factors& second) {
  const auto rank_chunks = [&](const Factors& factors) {
    return ceil_div(params.slots.rank_of(slot, factors.rank), kChunkRanks);
  };
  if (!paired) return {rank_chunks(first)};
  return shrinks_once(first, second) ? RankChunkCounts{rank_chunks(first), 0, true}
                                     : RankChunkCounts{rank_chunks(first), rank_chunks(second)};
}

__device__ __forceinline__ RankChunkCounts count_rank_chunks(const ExpertsParams& params, const GemmParams& gemm,
                                                             int slot) {
  if (gemm.factors[0] == nullptr) return {};
  const Factors first = gemm.factors[0][slot];
  return count_rank_chunks(params, gemm.paired, slot, first, gemm.paired ? Factors(gemm.factors[1][slot]) : first);
}

/// Writes one adapter's rank chunks, which end at position `end` in the list of the tile that begins at `first_row`.
__device__ __forceinline__ void write_rank_chunks(const GemmParams& gemm, int first_row, int end,
                                                  const RankChunkCounts& counts, int slot, int low, int high) {
  RankChunk* rank_chunks = gemm.rank_chunks + std::int64_t{first_row} * gemm.rank_chunks_per_row + end - counts.total();
#pragma unroll 1
  for (int i = 0; i < counts.total(); ++i) rank_chunks[i] = counts.rank_chunk(i, slot, low, high);
}

__device__ __forceinline__ void write_row(const ExpertsParams& params, const ExpertSet& set, unsigned pair, int token,
                                          int slot, int row) {
  set.row_of_pair[pair] = slot == kInvalid ? kInvalid : row;
  set.token_of_row[row] = token;
  if (set.pair_of_row != nullptr) set.pair_of_row[row] = pair;
  if (set.weight_of_row != nullptr)
    set.weight_of_row[row] = params.routing_weights ? params.routing_weights.value(token, pair - token * set.top_k) : 1;
}

/// For a pair whose `expert` is kNone or kInvalid.
__device__ __forceinline__ void skip_pair(const ExpertsParams& params, const ExpertSet& set, unsigned pair,
                                          int expert) {
  set.row_of_pair[pair] = expert;
  if (expert == kInvalid) report(params.faults, kBadExpertId);
}

/// `ExpertLookup::local` for a batch without a map.
template <class Id>
__device__ __forceinline__ int checked_expert(const ExpertSet& set, Id id) {
  return id >= kNone && id < set.experts ? static_cast<int>(id) : kInvalid;
}

template <class Visit>
__device__ __forceinline__ void for_each_bit(unsigned bits, Visit visit) {
#pragma unroll 1
  for (; bits != 0; bits &= bits - 1) visit(__ffs(bits) - 1);
}

__device__ __forceinline__ const void* address_of(const Strided& ids, int row, int column) {
  return static_cast<const char*>(ids.data) + ids.offset(row, column) * (ids.dtype == DType::kI64 ? 8 : 4);
}

/// So that a token's adapter id arrives together with its expert ids.
__device__ __forceinline__ void prefetch_token(const ExpertsParams& params, int token) {
  if (params.slots.ids) prefetch_to_l1(address_of(params.slots.ids, token, 0));
}

/// Other layers' weights have pushed the pool's tables out of L2, and they are read in a chain of dependent loads.
__device__ __forceinline__ void prefetch_tables(const ExpertsParams& params, int thread, int threads) {
  if (!params.slots.any()) return;
  const auto prefetch = [&](const void* table, int bytes) {
#pragma unroll 1
    for (int offset = thread * 128; table != nullptr && offset < bytes; offset += threads * 128) {
      prefetch_to_l2(static_cast<const char*>(table) + offset);
    }
  };
  const SlotDirectory& pool = params.slots.pool;
  prefetch(pool.entries, pool.bytes());
#pragma unroll
  for (const GemmParams& gemm : params.sets[kRouted].gemms) {
#pragma unroll
    for (const Factors* table : gemm.factors) prefetch(table, pool.slots * sizeof(Factors));
  }
}

}  // namespace moiety::cuda
