// What the router computes beside W x: its adapters' terms, and the shared expert's weight.
#pragma once

#include "backends/cuda/lora/low_rank.cuh"
#include "backends/cuda/params/checked_slots.cuh"
#include "backends/cuda/route/short_batch.cuh"

namespace moiety::cuda {

inline constexpr int kMaxExtrasTokens = kWarpSize;

// The lookups are a chain of dependent loads. Prefetched, they miss together and not one after another.
__device__ __forceinline__ void prefetch_extras(const LogitsParams& params) {
  const auto prefetch = [](const void* address, std::int64_t bytes) {
    if (address != nullptr) prefetch_span(address, bytes, static_cast<int>(threadIdx.x), kShortBatchThreads);
  };
  prefetch(params.slots.pool.entries, params.slots.pool.bytes());
  prefetch(params.router_factors, params.slots.pool.slots * sizeof(Factors));
  prefetch(params.shared_gate_factors, params.slots.pool.slots * sizeof(Factors));
  if (params.slots.ids) prefetch(params.slots.ids.data, size_of(params.slots.ids.dtype));
  if (params.shared_gate.column_stride == 1)
    prefetch(params.shared_gate.data, params.hidden * size_of(params.shared_gate.dtype));
}

/// A block serves `count` tokens. It looks their adapters up at once, and applies those that it finds one by one.
__device__ __forceinline__ void compute_extras(const LogitsParams& params, std::int64_t first_token, int count) {
  enum { kRouter, kGate, kMatrices };
  __shared__ int slots[kMaxExtrasTokens];
  __shared__ int ranks[kMaxExtrasTokens][kMatrices];
  __shared__ float gate_logits[kMaxExtrasTokens];
  const auto table = [&](int matrix) { return matrix == kRouter ? params.router_factors : params.shared_gate_factors; };
  if (first_token == 0) prefetch_extras(params);
  wait_for_previous_kernel();
  // The tables arrive in L1 together with the ids.
  for (auto slot = static_cast<int>(threadIdx.x); slot < params.slots.pool.slots; slot += kShortBatchThreads) {
    prefetch_to_l1(params.slots.pool.entries + slot);
    if (params.router_factors != nullptr) prefetch_to_l1(&params.router_factors[slot].rank);
  }

  // The last warp looks the adapters up, so that in a short batch the others are free for the gate. All read its
  // `slots` and `ranks`, and each other's `gate_logits`, after the __syncthreads_or below.
  bool adapted = false;
  const bool looks_up = warp_index() == kSplits - 1;
  const bool segments_valid = looks_up && check_segments(params.slots, params.faults);
  if (const int t = lane_index(); looks_up && t < count) {
    const int slot = check_slot(params.slots, segments_valid, first_token + t, params.faults);
    slots[t] = slot;
#pragma unroll
    for (int matrix = 0; matrix < kMatrices; ++matrix) {
      const bool exists = slot >= 0 && table(matrix) != nullptr;
      ranks[t][matrix] = exists ? params.slots.rank_of(slot, table(matrix)[slot].rank) : 0;
      adapted |= ranks[t][matrix] > 0;
    }
    if (params.scratch.adapted != nullptr) {
      params.scratch.adapted[first_token + t] = ranks[t][kRouter] > 0 || slot == kInvalid;
      // The router may be called alone, so a bad id must show in its weights too.
#pragma unroll 1
      for (int expert = 0; slot == kInvalid && expert < params.experts; ++expert) {
        params.scratch.adapter_terms[(first_token + t) * params.experts + expert] = NAN;
      }
    }
  }
  if (params.shared_weights) {
#pragma unroll 1
    for (int t = warp_index(); t < count; t += kSplits) {
      const float logit = warp_dot(Row(params.shared_gate, 0), Row(params.input, first_token + t), params.hidden);
      if (lane_index() == 0) gate_logits[t] = logit;
    }
  }

  const bool any_adapted = __syncthreads_or(adapted) != 0;
  // The usual way out, which spares a jump into code that is not in the cache.
  if (!any_adapted && !params.shared_weights) return;
  if (any_adapted) {
#pragma unroll 1
    for (int index = 0; index < count * kMatrices; ++index) {
      const int t = index / kMatrices;
      const int matrix = index % kMatrices;
      if (ranks[t][matrix] == 0) continue;
      const int outputs = matrix == kRouter ? params.experts : 1;
      const LowRank map{table(matrix)[slots[t]], params.factor_dtype, 0, ranks[t][matrix], params.hidden, outputs};
      apply_low_rank(map, Row(params.input, first_token + t), [&](int expert, float term) {
        if (matrix == kRouter) {
          params.scratch.adapter_terms[(first_token + t) * params.experts + expert] = term;
        } else {
          gate_logits[t] += term;
        }
      });
    }
  }
  if (const auto t = static_cast<int>(threadIdx.x); params.shared_weights && t < count) {
    params.shared_weights.set_value(first_token + t, 0, sigmoid(gate_logits[t]));
  }
}

}  // namespace moiety::cuda
