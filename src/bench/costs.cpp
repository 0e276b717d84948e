// What features cost: each is timed in turn with a baseline that lacks it.
#include <array>
#include <cmath>

#include "bench/check.hpp"
#include "bench/suites.hpp"
#include "bench/timing.hpp"
#include "moiety/layer.hpp"

namespace moiety::bench {
namespace {

constexpr int kCostRounds = 20;
constexpr std::uint64_t kRouterSeed = 2000;

/// The feature's, then the baseline's.
using Timers = std::array<Timer, 2>;

void compare(const Model& model, const Aim& aim, std::int64_t tokens, Results& results,
             const std::function<Timers()>& prepare) {
  Cost cost{.name = aim.name, .shape = model.shape().name, .tokens = tokens};
  cost.error = error_of([&] {
    const std::vector<double> times = interleaved_medians(prepare(), kCostRounds);
    cost.time_us = times[0];
    cost.baseline_us = times[1];
    cost.target_us = aim.target_us(cost.baseline_us);
  });
  results.add(cost);
}

// Spreads the adapters in use over the pool, and returns their slots. The other slots read the model's tensors in
// place, so that a full pool takes little memory.
std::vector<int> fill_pool(const Model& model, AdapterPool& pool) {
  constexpr int kInUse = 4;
  const int spacing = pool.capacity() / kInUse;
  std::vector<int> in_use;
  for (int slot = 0; slot < pool.capacity(); ++slot) {
    if ((slot + 1) % spacing == 0) {
      pool.replace(slot, model.adapter(static_cast<int>(in_use.size())), model.machine().stream());
      in_use.push_back(slot);
    } else {
      pool.attach(slot, model.adapter(kAdapters - 1), model.machine().stream());
    }
  }
  return in_use;
}

// Overwrites the batches' drawn routing with the layer's own.
void adopt_routing(const Layer& layer, const Batches& batches, Stream stream) {
  const Tensor scratch(DType::kU8, layer.device(), {static_cast<std::int64_t>(layer.workspace_bytes(batches.tokens))});
  for (std::int64_t index = 0; index < batches.count; ++index) {
    const Batch batch = batches[index];
    layer.route({.input = batch.input, .record = batch.routing}, {scratch.view().data, scratch.bytes()}, stream);
  }
  synchronize(layer.device(), stream);
}

// Experts with the model's adapters loaded.
struct Contender {
  explicit Contender(const Model& its_model) : model(its_model) {}

  Timer timer(std::int64_t tokens, int adapters) const {
    return checked_timer(model, Batches(model, tokens, std::span(slots).first(adapters)), experts);
  }

  const Model& model;
  Experts experts = model.experts();
  std::vector<int> slots = model.load_adapters(experts.adapters());
};

}  // namespace

void measure_idle_pool(const Model& model, TokenCounts token_counts, Results& results) {
  const Experts without_pool = model.experts(0);
  Experts with_pool = model.experts();
  model.load_adapters(with_pool.adapters());
  for (const std::int64_t tokens : token_counts) {
    compare(model, {"idle pool", 1.03}, tokens, results, [&] {
      return Timers{checked_timer(model, Batches(model, tokens, std::array{-1}), with_pool),
                    checked_timer(model, Batches(model, tokens), without_pool)};
    });
  }
}

void measure_routing(const Model& model, TokenCounts token_counts, Results& results) {
  const Machine& machine = model.machine();
  const Shape& shape = model.shape();
  const float deviation = 1 / std::sqrt(static_cast<float>(shape.hidden));
  const Tensor router = machine.random(model.dtype(), {shape.experts, shape.hidden}, deviation, kRouterSeed);
  Layer layer({.router = {.renormalize = true}, .experts = model.config()},
              {.router = {.weight = router}, .routed = model.weights()}, {model.options()});
  Experts experts = model.experts();
  model.load_adapters(layer.adapters());
  const std::vector<int> slots = model.load_adapters(experts.adapters());
  const Forward route_and_run = [&layer](const Batch& batch, Workspace workspace, Stream stream) {
    layer.forward({.input = batch.input, .adapters = batch.adapters, .output = batch.output}, workspace, stream);
  };
  for (const std::int64_t tokens : token_counts) {
    for (const int adapters : {0, kAdapters}) {
      compare(model, {adapters == 0 ? "routing" : "routing, with adapters", 1, 6}, tokens, results, [&] {
        const Batches batches(model, tokens, std::span(slots).first(adapters));
        adopt_routing(layer, batches, machine.stream());
        return Timers{checked_timer(model, batches, layer.workspace_bytes(tokens), route_and_run),
                      checked_timer(model, batches, experts)};
      });
    }
  }
}

void measure_pool_size(const Model& model, TokenCounts token_counts, Results& results) {
  Experts large = model.experts(256);
  Experts small = model.experts(8);
  const std::vector<int> large_slots = fill_pool(model, large.adapters());
  const std::vector<int> small_slots = fill_pool(model, small.adapters());
  for (const std::int64_t tokens : token_counts) {
    compare(model, {"256 slots", 1.03}, tokens, results, [&] {
      return Timers{checked_timer(model, Batches(model, tokens, large_slots), large),
                    checked_timer(model, Batches(model, tokens, small_slots), small)};
    });
  }
}

void measure_replace(const Model& model, TokenCounts /*token_counts*/, Results& results) {
  const Machine& machine = model.machine();
  const Stream stream = machine.stream();
  Experts experts = model.experts();
  AdapterPool& pool = experts.adapters();
  const auto values = static_cast<std::int64_t>(model.shape().experts * model.shape().factor_values());
  const Tensor sources = machine.random(model.dtype(), {kAdapters, values}, 1, 0);
  const Tensor target(model.dtype(), machine.device(), {values});

  // Both read their sources in rotation, so that neither finds them in a cache.
  const auto rotating = [&](auto step) {
    return wall_timer([&machine, step, turn = 0]() mutable {
      step(turn++ % kAdapters);
      synchronize(machine.device(), machine.stream());
    });
  };
  compare(model, {"replace", 3, 50}, 0, results, [&] {
    const int slot = pool.load(model.adapter(1), stream);
    pool.replace(slot, model.adapter(0), stream);
    checked_timer(model, Batches(model, 1, std::array{slot}), experts);
    return Timers{rotating([&, slot](int source) { pool.replace(slot, model.adapter(source), stream); }),
                  rotating([&](int source) {
                    machine.plain_copy(target.view().data, sources.view().select(0, source).data, target.bytes());
                  })};
  });
}

void measure_act_order(const Model& model, TokenCounts token_counts, Results& results) {
  const Model reordered = model.with_act_order();
  const Contender with(reordered);
  const Contender without(model);
  for (const std::int64_t tokens : token_counts) {
    for (const int adapters : {0, kAdapters}) {
      compare(model, {adapters == 0 ? "act-order" : "act-order, with adapters", 1.10}, tokens, results, [&] {
        return Timers{with.timer(tokens, adapters), without.timer(tokens, adapters)};
      });
    }
  }
}

}  // namespace moiety::bench
