// Random batches for a model, on the device.
#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "bench/workload.hpp"

namespace moiety::bench {

/// How batches are drawn.
struct Traffic {
  enum Routes {
    kUniform,
    kZipf,         ///< the nth most popular expert is drawn in proportion to 1 / n
    kSameExperts,  ///< for all the tokens of a batch
  };

  std::string name;
  Routes routes = kUniform;
  bool by_request = false;  ///< runs of tokens share an adapter, and are given as requests
  /// If not 0, the batches are masked slabs of this capacity. They hold as many rows as the tokens have pairs.
  std::int64_t slab_rows = 0;
  bool fp8_input = false;  ///< for slabs, with scales as DeepEP lays them out
};

/// Batches of one size that run in turn, each with its own routing, so that none finds its weights in a cache.
/// The inputs and routings depend only on the shape, the size and the traffic.
struct Batches {
  /// Each token draws one of the model's first `slots.size()` adapters, which lies in that slot. A slot of -1 is no
  /// adapter. Without slots, the batches carry no adapter ids at all.
  Batches(const Model& model, std::int64_t asked_tokens, std::span<const int> slots = {}, const Traffic& traffic = {});

  Batch operator[](std::int64_t index) const;
  std::size_t workspace_bytes(const Experts& experts) const;
  /// The mean over the batches.
  double floor_us(const Model& model, const Rates& rates) const;

  /// Consecutive tokens, counted through all the batches.
  struct Run {
    std::int64_t first;
    std::int64_t tokens;
  };

  std::int64_t count;
  std::int64_t tokens;                 ///< T; with slabs, all their rows
  Tensor input;                        ///< [count, T, H]
  Tensor output;                       ///< [count, T, H]
  Tensor expert_ids;                   ///< [count, T, k]. With slabs k is 1, and only the check reads these two
  Tensor weights;                      ///< [count, T, k]
  Tensor slot_ids;                     ///< [count, T]
  std::vector<std::int32_t> adapters;  ///< [count * T]: the model's adapter for each token, or -1
  std::vector<Run> live;               ///< the tokens that are not masked

 private:
  void draw_routes(const Model& model, Traffic::Routes routes, std::mt19937& random);
  void draw_slabs(const Model& model, std::int64_t slab_rows, std::mt19937& random);
  void draw_adapters(const Machine& machine, std::span<const int> slots, bool by_request, std::mt19937& random);
  void make_input_fp8(const Model& model);

  std::int64_t slab_pairs_ = 0;
  Tensor slab_counts_;  // [count, E]
  Tensor seg_indptr_;   // [count, requests + 1]
  Tensor req_to_lora_;  // [count, requests]
  Tensor codes_;        // [count, T, H]: the values of `input` in E4M3
  Tensor scales_;       // [count, E, H / 128, capacity]
};

}  // namespace moiety::bench
