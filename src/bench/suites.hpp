// The measurements that suites are made of. Each adds to a report, and survives a case that fails.
#pragma once

#include <cstdint>
#include <exception>
#include <ostream>
#include <span>
#include <string>

#include "bench/batches.hpp"
#include "bench/report.hpp"

namespace moiety::bench {

struct Results {
  Report report;
  std::ostream& progress;
  bool every_tile = false;                  ///< rows also time each tile shape that can be forced
  const RateTimers* rate_timers = nullptr;  ///< if given, they take turns with each row's case, and set its floor

  void add(const Row& row) { progress << line_of(report.rows.emplace_back(row)) << std::endl; }
  void add(const Cost& cost) { progress << line_of(report.costs.emplace_back(cost)) << std::endl; }
};

/// The project's aim: at most `factor` times a baseline, plus `extra_us`.
struct Aim {
  const char* name = "";
  double factor = 1;
  double extra_us = 0;

  double target_us(double baseline_us) const { return factor * baseline_us + extra_us; }
};

using TokenCounts = std::span<const std::int64_t>;

/// The rates that the floor of this kind needs.
Rates measure_rates(const Machine& machine, const WeightKind& kind);
/// The experts without adapters and with, against the floor.
void measure_floors(const Model& model, TokenCounts token_counts, Results& results);
/// Tokens that name no adapter, with a loaded pool, against a layer that has no pool.
void measure_idle_pool(const Model& model, TokenCounts token_counts, Results& results);
/// A layer that routes, against its experts alone with the same routing.
void measure_routing(const Model& model, TokenCounts token_counts, Results& results);
/// Four adapters in use in a full pool of 256, against the same in a full pool of 8.
void measure_pool_size(const Model& model, TokenCounts token_counts, Results& results);
/// Replacing an adapter from tensors on the device, against a plain copy of its bytes.
void measure_replace(const Model& model, TokenCounts token_counts, Results& results);
/// The model's integer weights with act-order, against the same without.
void measure_act_order(const Model& model, TokenCounts token_counts, Results& results);

// These time the experts with adapters against the floor, each under its own kind of traffic.
void measure_uniform(const Model& model, TokenCounts token_counts, Results& results);
/// Skewed routes, and all tokens on the same experts.
void measure_routes(const Model& model, TokenCounts token_counts, Results& results);
/// Adapters of other numbers, ranks and layouts.
void measure_adapter_kinds(const Model& model, TokenCounts token_counts, Results& results);
/// No adapter, then more and more of them, then eight of growing rank.
void measure_adapter_sweep(const Model& model, TokenCounts token_counts, Results& results);
void measure_requests(const Model& model, TokenCounts token_counts, Results& results);
/// With a cap on the workspace.
void measure_capped(const Model& model, TokenCounts token_counts, Results& results);
/// The model is one rank's experts, and gets as many pairs as a rank with these tokens sends.
void measure_slabs(const Model& model, TokenCounts token_counts, Results& results);

/// A forward and its backward with one adapter, and with eight, against twice the forward's floor.
void measure_training(const Model& model, TokenCounts token_counts, Results& results);

/// The dispatchers' packing, unpacking and summing, against plain copies.
void measure_packing(const Machine& machine, const Shape& shape, DType dtype, TokenCounts token_counts,
                     Results& results);

/// What `work` threw, or nothing.
template <class Work>
std::string error_of(Work work) {
  try {
    work();
    return {};
  } catch (const std::exception& error) {
    return error.what();
  }
}

}  // namespace moiety::bench
