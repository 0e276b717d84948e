#include "backends/cpu/backward/set_backward.hpp"

#include <cstring>
#include <numeric>
#include <utility>

#include "backends/cpu/backward/factor_gradients.hpp"
#include "backends/cpu/lora.hpp"

namespace moiety::cpu {
namespace {

// Few, since runs are the tasks of the shrinks.
constexpr int kRunPairs = 64;

// Calls visit(run) for each run of pairs that agree in `field`. A long one is cut evenly into runs of at most
// `longest`.
template <class Visit>
void for_each_run_of(std::span<const Pair> pairs, int Pair::*field, std::int64_t longest, const Visit& visit) {
  while (!pairs.empty()) {
    const auto differs = [&](const Pair& pair) { return pair.*field != pairs.front().*field; };
    std::int64_t left = std::ranges::find_if(pairs, differs) - pairs.begin();
    for (std::int64_t pieces = ceil_div(left, longest); pieces > 0; --pieces) {
      const std::int64_t size = left / pieces;
      visit(pairs.first(size));
      pairs = pairs.subspan(size);
      left -= size;
    }
  }
}

BackwardProduct take_product(const BackwardSet& set, const BaseWeights& weights, Arena& arena, std::int64_t pairs) {
  const std::int64_t rank = weights.defined() ? set.max_rank : 0;
  return {.weights = weights,
          .shrunk = {{arena, set.multiplier, pairs, rank}},
          .shrunk_gradient = {{arena, set.multiplier, pairs, rank}}};
}

float* floats_of(const TensorView& rows, const Pair& pair) {
  return static_cast<float*>(rows.data) + pair.index * rows.strides[0];
}

float dot(const Row& first, const Row& second) {
  Sums sums{};
  for (std::int64_t column = 0; column < first.size(); column += kPanelWidth) {
    const Sums left = first.read(column);
    const Sums right = second.read(column);
    for (int i = 0; i < kPanelWidth; ++i) sums.values[i] += left.values[i] * right.values[i];
  }
  return std::accumulate(std::begin(sums.values), std::end(sums.values), 0.F);
}

// Of a [T, H] or a [T, k, H].
Row row_of_pair(const TensorView& view, std::int64_t token, int choice) {
  return {view, token, view.ndim == 3 ? choice : 0};
}

}  // namespace

SetBackward::SetBackward(const BackwardSet& set, Arena& arena, Tokens tokens)
    : set_(set),
      tokens_(tokens),
      pairs_(tokens.count * top_k()),
      plan_(arena, pairs_),
      workers_(arena, set.kernels, set.multiplier.operand_size, set.threads, pairs_),
      routes_(arena.take<Route>(pairs_)),
      tiles_(arena.take<Pairs>(pairs_), std::size_t{0}),
      runs_(arena.take<Pairs>(pairs_), std::size_t{0}),
      gate_(take_product(set, set.gate, arena, pairs_)),
      up_(take_product(set, set.up, arena, pairs_)),
      down_(take_product(set, set.down, arena, pairs_)) {
  const auto take = [&](std::int64_t depth, bool for_each_pair) {
    return PairOperands{{arena, set.multiplier, for_each_pair ? pairs_ : tokens.count, depth},
                        for_each_pair ? 1 : top_k()};
  };
  const std::int64_t width = set.down.inputs;
  gate_.input = up_.input = take(set.max_rank > 0 ? set.up.inputs : 0, set.config.weight_on_input);
  gate_.output_gradient = take(set.gate.outputs, true);
  up_.output_gradient = take(set.up.outputs, true);
  down_.input = take(set.max_rank > 0 ? width : 0, true);
  down_.output_gradient = take(set.down.outputs, set.config.no_combine);
  input_gradients_ = take_tensor(arena, DType::kF32, {pairs_, is_dense() ? width : set.up.inputs});
  if (set.down.reorders() && !is_dense()) reordered_gradients_ = take_tensor(arena, DType::kF32, {pairs_, width});
  output_products_ = arena.take<float>(pairs_ * workers_.blocks(width));
}

void SetBackward::run(const BackwardCall& call, bool accumulates) {
  const SlotLookup& slots = call.fused.slots;
  const ExpertFactors& tables = set_.shared ? call.fused.shared : call.fused.routed;
  gate_.factors = tables.gate;
  up_.factors = tables.up;
  down_.factors = tables.down;
  const Strided weights_gradient(set_.shared ? call.shared_weights_gradient : call.routing_gradient);
  const auto of_set = set_.shared ? &SlotGradients::shared : &SlotGradients::routed;
  const bool to_factors = std::ranges::any_of(call.factors, [&](const SlotGradients& each) {
    const auto& [gate, up, down] = each.*of_set;
    return gate.defined() || up.defined() || down.defined();
  });
  const bool to_inputs = call.input_gradient.defined() || (weights_gradient && set_.config.weight_on_input);
  if (!to_factors && !to_inputs && !weights_gradient) return;

  plan(call);
  parallel_for(set_.threads, tokens_.count, [&](std::int64_t token) { pack_token(call, token, to_factors); });
  shrink_gradients(slots, {&down_});
  if (!is_dense()) {
    const TensorView& kept = set_.shared ? call.fused.shared_preactivations : call.fused.routed_preactivations;
    propagate(slots, {&down_}, reordered_gradients_, [&](Pairs tile, Columns columns, BlockSums* sums) {
      differentiate_activation(kept, tile, columns, sums);
    });
    if (to_inputs || to_factors) shrink_gradients(slots, {&gate_, &up_});
  }
  if (to_inputs) {
    const auto store = [&](Pairs tile, Columns columns, const BlockSums* sums) {
      for (const Pair& pair : tile) {
        std::memcpy(floats_of(input_gradients_, pair) + columns.first, sums++, columns.count * sizeof(float));
      }
    };
    is_dense() ? propagate(slots, {&down_}, input_gradients_, store)
               : propagate(slots, {&up_, &gate_}, input_gradients_, store);
  }
  if (to_factors) {
    for (const BackwardProduct* product : {&gate_, &up_, &down_}) shrink_inputs(slots, *product);
    FactorGradients{workers_,   set_.multiplier.operand_size, plan_.pairs(), set_.experts, slots, gate_, up_, down_,
                    accumulates}
        .write(call.factors, of_set);
  }
  parallel_for(set_.threads, weights_gradient ? pairs_ : 0, [&](std::int64_t pair) {
    const int choice = static_cast<int>(pair % top_k());
    weights_gradient.set_value(tokens_.first + pair / top_k(), choice, weight_gradient(call, pair / top_k(), choice));
  });
}

void SetBackward::add_input_gradient(std::int64_t token, std::int64_t column, Sums& sums) const {
  for (std::int64_t pair = token * top_k(); pair < (token + 1) * top_k(); ++pair) {
    if (routes_[pair].expert >= 0) add(sums, Row(input_gradients_, pair).read(column), routes_[pair].on_input);
  }
}

void SetBackward::plan(const BackwardCall& call) {
  const ExpertLookup experts = set_.shared ? ExpertLookup() : ExpertLookup(call.batch, set_.experts);
  plan_.build(tokens_, top_k(), experts, call.fused.slots);

  const Strided weights(set_.shared ? call.batch.shared_weights : call.batch.routing.weights);
  const float scaling = set_.config.routed_scaling_factor;
  std::fill_n(routes_, pairs_, Route{kNone});
  for (const Pair& pair : plan_.pairs()) {
    const float weight = weights ? weights.value(tokens_.first + pair.index / top_k(), pair.index % top_k()) : 1;
    routes_[pair.index] =
        set_.config.weight_on_input ? Route{pair.expert, weight, scaling} : Route{pair.expert, 1, weight * scaling};
  }

  const auto append = [](std::span<Pairs>& list, Pairs pairs) {
    list = {list.data(), list.size() + 1};
    list.back() = pairs;
  };
  for_each_run_of(plan_.pairs(), &Pair::expert, kBlockTokens, [&](Pairs tile) {
    append(tiles_, tile);
    for_each_run_of(tile, &Pair::slot, kRunPairs, [&](Pairs run) {
      if (run.front().slot >= 0) append(runs_, run);
    });
  });
}

void SetBackward::pack_token(const BackwardCall& call, std::int64_t token, bool with_input) const {
  const auto pack = [&](const PairOperands& to, const TensorView& from, bool weighted) {
    for (int choice = 0; choice < top_k(); choice += to.pairs_in_each) {
      const std::int64_t pair = token * top_k() + choice;
      const Row row = row_of_pair(from, tokens_.first + token, choice);
      for (std::int64_t column = 0; column < row.size(); column += kPanelWidth) {
        Sums values = row.read(column);
        if (weighted) scale(values, routes_[pair].on_input);
        to.operands.set(pair / to.pairs_in_each, column, row.size(), values);
      }
    }
  };
  pack(down_.output_gradient, call.output_gradient, false);
  if (with_input) pack(is_dense() ? down_.input : up_.input, call.batch.input, set_.config.weight_on_input);
}

void SetBackward::shrink_gradients(const SlotLookup& slots, Products products) const {
  const std::int64_t count = std::ssize(products);
  workers_.for_each(std::ssize(runs_) * count, count, [&](const Worker& worker, std::int64_t task) {
    const BackwardProduct& product = *products.begin()[task % count];
    const Pairs run = runs_[task / count];
    const LowRank update(product.factors, set_.dtype, slots, run.front().slot, run.front().expert);
    const std::byte* operands[kRunPairs];
    for (std::int64_t block = 0; block < workers_.blocks(update.rank()); ++block) {
      const Columns ranks = workers_.block(block, update.rank());
      BlockSums* sums = worker.start(static_cast<int>(run.size()), ranks);
      worker.add(update.b(product.weights.outputs), set_.dtype, ranks, product.output_gradient.of(run, operands), sums);
      for (std::size_t i = 0; i < run.size(); ++i) {
        for (int panel = 0; panel < ranks.panels(); ++panel) {
          scale(sums[i].panels[panel], update.scale());
          product.shrunk_gradient.operands.set(run[i].index, ranks.of_panel(panel), update.rank(),
                                               sums[i].panels[panel]);
        }
      }
    }
  });
}

// The forward does not keep these: they cost little beside the base products.
void SetBackward::shrink_inputs(const SlotLookup& slots, const BackwardProduct& product) const {
  parallel_for(set_.threads, product.factors != nullptr ? std::ssize(runs_) : 0, [&](std::int64_t index) {
    const Pairs run = runs_[index];
    const LowRank update(product.factors, set_.dtype, slots, run.front().slot, run.front().expert);
    const std::byte* operands[kRunPairs];
    for (int row = 0; row < update.rank(); row += kPanelWidth) {
      Sums sums[kRunPairs];
      std::fill_n(sums, run.size(), Sums{});
      set_.multiplier.multiply(update.a(0, product.weights.inputs).panel(row), product.input.of(run, operands), sums);
      for (std::size_t i = 0; i < run.size(); ++i) {
        scale(sums[i], update.scale());
        product.shrunk.operands.set(run[i].index, row, update.rank(), sums[i]);
      }
    }
  });
}

// Calls work(worker, tile, columns of a block, the tile's sums, which are zeros).
template <class Work>
void SetBackward::for_each_block(std::int64_t columns, const Work& work) const {
  const std::int64_t blocks = workers_.blocks(columns);
  workers_.for_each(std::ssize(tiles_) * blocks, blocks, [&](const Worker& worker, std::int64_t task) {
    const Pairs tile = tiles_[task / blocks];
    const Columns block = workers_.block(task % blocks, columns);
    work(worker, tile, block, worker.start(static_cast<int>(tile.size()), block));
  });
}

// A block of act-order weights stands for inputs from all over the row. So their product is a step of its own.
void SetBackward::add_reordered(const BackwardProduct& product, const TensorView& to, bool first) const {
  for_each_block(product.weights.inputs, [&](const Worker& worker, Pairs tile, Columns columns, BlockSums* sums) {
    const std::byte* operands[kBlockTokens];
    worker.add(product.weights, tile.front().expert, columns, product.output_gradient.of(tile, operands), sums);
    const std::int32_t* order = product.weights.quantized->order(tile.front().expert) + columns.first;
    for (const Pair& pair : tile) {
      float* row = floats_of(to, pair);
      for (int i = 0; i < columns.count; ++i) {
        row[order[i]] = sums->panels[i / kPanelWidth].values[i % kPanelWidth] + (first ? 0 : row[order[i]]);
      }
      ++sums;
    }
  });
}

// Calls finish(tile, columns, sums) with the sum over the products of W^T output_gradient + A^T shrunk_gradient.
// `partial` has a row for each pair, and is needed only for weights that reorder their inputs.
template <class Finish>
void SetBackward::propagate(const SlotLookup& slots, Products products, const TensorView& partial,
                            const Finish& finish) const {
  bool started = false;
  for (const BackwardProduct* product : products) {
    if (product->weights.reorders()) add_reordered(*product, partial, !std::exchange(started, true));
  }
  const std::int64_t inputs = (*products.begin())->weights.inputs;
  for_each_block(inputs, [&](const Worker& worker, Pairs tile, Columns columns, BlockSums* sums) {
    const int expert = tile.front().expert;
    for (std::size_t i = 0; started && i < tile.size(); ++i) {
      std::memcpy(sums + i, floats_of(partial, tile[i]) + columns.first, columns.count * sizeof(float));
    }
    const std::byte* operands[kBlockTokens];
    for (const BackwardProduct* product : products) {
      if (!product->weights.defined()) continue;
      if (!product->weights.reorders()) {
        worker.add(product->weights, expert, columns, product->output_gradient.of(tile, operands), sums);
      }
      for_each_run_of(tile, &Pair::slot, kBlockTokens, [&](Pairs run) {
        const LowRank update(product->factors, set_.dtype, slots, run.front().slot, expert);
        if (update.rank() == 0) return;
        worker.add(update.a(0, inputs), set_.dtype, columns, product->shrunk_gradient.of(run, operands),
                   sums + (run.data() - tile.data()));
      });
    }
    finish(tile, columns, sums);
  });
}

// `sums` are the gradients of the activations, but for the routing weight. With that left out, their product with the
// activations is the weight's own gradient, and the experts' outputs need not be kept.
void SetBackward::differentiate_activation(const TensorView& kept, Pairs tile, Columns columns, BlockSums* sums) const {
  const bool gated = set_.gate.defined();
  const TensorView kept_gate = kept.select(2, 0);
  const TensorView kept_up = kept.select(2, gated ? 1 : 0);
  const std::int64_t width = set_.down.inputs;
  const std::int64_t blocks = workers_.blocks(width);
  const std::int64_t size = size_of(kept.dtype);
  for (const Pair& pair : tile) {
    // The forward kept them in the batch's order, so an expert's pairs lie far apart.
    constexpr std::ptrdiff_t kAhead = 4;
    const std::int64_t later = (&pair)[std::min(kAhead, &tile.back() - &pair)].index;
    const std::int64_t start =
        (tokens_.first + later / top_k()) * kept.strides[0] + later % top_k() * kept.strides[1] + columns.first;
    for (const TensorView* view : {&kept_gate, &kept_up}) {
      prefetch_bytes(static_cast<const std::byte*>(view->data) + start * size, columns.count * size);
    }

    const std::int64_t token = tokens_.first + pair.index / top_k();
    BlockSums gate;
    BlockSums up;
    for (int panel = 0; panel < columns.panels(); ++panel) {
      if (gated) gate.panels[panel] = Row(kept_gate, token, pair.index % top_k()).read(columns.of_panel(panel));
      up.panels[panel] = Row(kept_up, token, pair.index % top_k()).read(columns.of_panel(panel));
    }
    output_products_[pair.index * blocks + workers_.blocks(columns.first)] =
        set_.kernels.differentiate(set_.config.activation, routes_[pair.index].on_output, gated ? gate.panels : nullptr,
                                   up.panels, sums->panels, columns.panels());
    for (int panel = 0; panel < columns.panels(); ++panel) {
      const std::int64_t column = columns.of_panel(panel);
      if (gated) gate_.output_gradient.operands.set(pair.index, column, width, gate.panels[panel]);
      up_.output_gradient.operands.set(pair.index, column, width, up.panels[panel]);
      if (set_.max_rank > 0) down_.input.operands.set(pair.index, column, width, sums->panels[panel]);
    }
    ++sums;
  }
}

float SetBackward::weight_gradient(const BackwardCall& call, std::int64_t token, int choice) const {
  const std::int64_t pair = token * top_k() + choice;
  const int expert = routes_[pair].expert;
  if (expert < 0) return 0;
  if (set_.config.weight_on_input) return dot({call.batch.input, tokens_.first + token}, {input_gradients_, pair});
  const std::int64_t blocks = workers_.blocks(set_.down.inputs);
  float sum = std::accumulate(output_products_ + pair * blocks, output_products_ + (pair + 1) * blocks, 0.F);
  if (set_.down_bias.defined()) {
    sum += dot(row_of_pair(call.output_gradient, tokens_.first + token, choice), {set_.down_bias, expert});
  }
  return sum * set_.config.routed_scaling_factor;
}

}  // namespace moiety::cpu
