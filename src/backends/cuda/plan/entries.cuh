// What the long plan and the short plan both read and write.
#pragma once

#include "backends/cuda/params/checked_slots.cuh"
#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// How many strips an adapter has on each of a product's matrices.
struct StripCounts {
  int first = 0;
  int second = 0;
  bool both = false;  // the first's strips serve the second too

  __device__ int total() const { return first + second; }
  __device__ Strip strip(int index, int slot, int low, int high) const {
    const bool of_second = index >= first;
    return {static_cast<std::int16_t>(slot), static_cast<std::uint8_t>(both ? 3 : 1 + of_second),
            static_cast<std::uint8_t>(of_second ? index - first : index), static_cast<std::int16_t>(low),
            static_cast<std::int16_t>(high)};
  }
};

__device__ __forceinline__ StripCounts count_strips(const Job& job, bool paired, int slot, const Factors& first,
                                                    const Factors& second) {
  const auto strips = [&](const Factors& factors) {
    return ceil_div(job.slots.rank_of(slot, factors.rank), kStripRanks);
  };
  if (!paired) return {strips(first)};
  return shrinks_once(first, second) ? StripCounts{strips(first), 0, true} : StripCounts{strips(first), strips(second)};
}

__device__ __forceinline__ StripCounts count_strips(const Job& job, const Product& product, int slot) {
  if (product.factors[0] == nullptr) return {};
  const Factors first = product.factors[0][slot];
  return count_strips(job, product.paired, slot, first, product.paired ? Factors(product.factors[1][slot]) : first);
}

/// Writes one adapter's strips, which end at position `end` among those of the tile that begins at `first_row`.
__device__ __forceinline__ void write_strips(const Product& product, int first_row, int end, const StripCounts& counts,
                                             int slot, int low, int high) {
  Strip* strips = product.strips + std::int64_t{first_row} * product.strips_per_row + end - counts.total();
#pragma unroll 1
  for (int i = 0; i < counts.total(); ++i) strips[i] = counts.strip(i, slot, low, high);
}

__device__ __forceinline__ void write_row(const Job& job, const Bank& bank, unsigned pair, int token, int slot,
                                          int row) {
  bank.row_of_pair[pair] = slot == kInvalid ? kInvalid : row;
  bank.token_of_row[row] = token;
  if (bank.pair_of_row != nullptr) bank.pair_of_row[row] = pair;
  if (bank.weight_of_row != nullptr)
    bank.weight_of_row[row] = job.routing_weights ? job.routing_weights.value(token, pair - token * bank.top_k) : 1;
}

/// For a pair whose `expert` is kNone or kInvalid.
__device__ __forceinline__ void skip_pair(const Job& job, const Bank& bank, unsigned pair, int expert) {
  bank.row_of_pair[pair] = expert;
  if (expert == kInvalid) report(job.faults, kBadExpertId);
}

/// `ExpertLookup::local` for a batch without a map.
template <class Id>
__device__ __forceinline__ int checked_expert(const Bank& bank, Id id) {
  return id >= kNone && id < bank.experts ? static_cast<int>(id) : kInvalid;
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
__device__ __forceinline__ void prefetch_token(const Job& job, int token) {
  if (job.slots.ids) prefetch_to_l1(address_of(job.slots.ids, token, 0));
}

/// Other layers' weights have pushed the pool's tables out of L2, and they are read in a chain of dependent loads.
__device__ __forceinline__ void prefetch_tables(const Job& job, int thread, int threads) {
  if (!job.slots.any()) return;
  const auto prefetch = [&](const void* table, int bytes) {
#pragma unroll 1
    for (int offset = thread * 128; table != nullptr && offset < bytes; offset += threads * 128) {
      prefetch_to_l2(static_cast<const char*>(table) + offset);
    }
  };
  const SlotDirectory& pool = job.slots.pool;
  prefetch(pool.entries, pool.bytes());
#pragma unroll
  for (const Product& product : job.banks[kRouted].products) {
#pragma unroll
    for (const Factors* table : product.factors) prefetch(table, pool.slots * sizeof(Factors));
  }
}

}  // namespace moiety::cuda
