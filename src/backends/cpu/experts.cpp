#include "backends/cpu/experts.hpp"

#include <cstring>

#include "backends/cpu/isa.hpp"
#include "backends/cpu/lora.hpp"
#include "core/weight_reader.hpp"

namespace moiety::cpu {
namespace {

// Of a [tokens, k, columns] view whose first two axes are contiguous.
Row row_of(const TensorView& view, const Pair& pair) { return {view, 0, pair.index}; }

void store(const TensorView& view, const Tile& tile, std::int64_t column, const Sums* sums) {
  for (const Pair& pair : tile.pairs) row_of(view, pair).write(column, *sums++);
}

void load(const TensorView& view, const Tile& tile, std::int64_t column, Sums* sums) {
  for (const Pair& pair : tile.pairs) *sums++ = row_of(view, pair).read(column);
}

void gather(const Operands& operands, int pairs_per_operand, std::span<const Pair> pairs, const std::byte** to) {
  for (const Pair& pair : pairs) *to++ = operands[pair.index / pairs_per_operand];
}

void widen_fp8(const Batch& batch, std::int64_t token, const Operands& to, std::int64_t index) {
  static_assert(kInputScaleGroup % kPanelWidth == 0);
  const WeightReader reader = fp8_input_reader(batch);
  const std::int64_t hidden = batch.input.shape[1];
  for (std::int64_t column = 0; column < hidden; column += kPanelWidth) {
    const float scale = reader.scale(0, token, reader.group(0, column));
    Sums values;
    for (int i = 0; i < panel_width(column, hidden); ++i) {
      values.values[i] = from_e4m3(reader.code(0, token, column + i)) * scale;
    }
    to.set(index, column, hidden, values);
  }
}

const ExpertWeights& weights_of(const Problem& problem, bool shared) {
  return shared ? problem.shared : problem.routed;
}

// All products of a set share their operands' form.
const Multiplier& multiplier_for(const Kernels& kernels, const ExpertWeights& weights) {
  const bool exact =
      needs_f32_operands(weights.gate) || needs_f32_operands(weights.up) || needs_f32_operands(weights.down);
  return exact ? exact_multiplier(kernels, weights.dtype()) : fastest_multiplier(kernels, weights.dtype());
}

// So few are quickly interleaved again for each panel, which spares a step that all threads wait for.
constexpr int kFewPairs = 4;

std::int64_t padded_depth(const Weights& weights) { return round_up(weights.inputs(), kPanelWidth); }

// Outputs that the caches cannot keep until they are combined are not worth fetching in order to be overwritten.
bool streams_outputs(const ExpertSet& set, std::int64_t pairs) {
  constexpr std::int64_t kCachedPerThread = 1 << 18;  // values
  const std::int64_t hidden = set.source.hidden();
  return set.multiplier.stream != nullptr && hidden % kPanelWidth == 0 &&
         pairs * hidden > set.threads * kCachedPerThread;
}

bool interleave_alike(const Weights& gate, const Weights& up) {
  return gate.format() == up.format() && !gate.reorders() && !up.reorders();
}

template <class Value>
void pick(const std::byte* from, std::span<const std::int32_t> order, std::byte* to) {
  Value values[kPanelWidth] = {};
  for (std::size_t i = 0; i < order.size(); ++i)
    std::memcpy(values + i, from + order[i] * sizeof(Value), sizeof(Value));
  std::memcpy(to, values, sizeof(values));
}

std::int64_t reordered_depth(const Weights& weights) { return weights.reorders() ? weights.inputs() : 0; }

}  // namespace

ExpertSet::ExpertSet(const Problem& problem, const Kernels& kernels, bool shared)
    : kernels(kernels),
      multiplier(multiplier_for(kernels, weights_of(problem, shared))),
      source(weights_of(problem, shared)),
      gate(source.gate, problem.threads),
      up(source.up, problem.threads),
      down(source.down, problem.threads),
      activation(problem.config.activation),
      shared(shared),
      weight_on_input(!shared && problem.config.weight_on_input),
      hooked(problem.hooked),
      top_k(shared ? 1 : problem.config.top_k),
      max_rank(problem.max_adapters > 0 ? problem.max_rank : 0),
      threads(problem.threads) {}

ExpertPass::ExpertPass(const ExpertSet& set, Arena& arena, Tokens tokens)
    : set_(set),
      tokens_(tokens),
      plan_(arena, tokens.count * set.top_k),
      streams_outputs_(streams_outputs(set, tokens.count * set.top_k)) {
  const std::int64_t pairs = tokens.count * set.top_k;
  const std::int64_t width = set.source.width();
  const bool fixed_point = set.in_fixed_point(set.gate) || set.in_fixed_point(set.up) || set.in_fixed_point(set.down);
  inputs_ = {arena, set.multiplier, tokens.count, set.up.defined() ? set.source.hidden() : 0, fixed_point};
  activations_ = {arena, set.multiplier, pairs, width, fixed_point};
  shrunk_gate_ = {arena, set.multiplier, pairs, set.gate.defined() ? set.max_rank : 0};
  shrunk_ = {arena, set.multiplier, pairs, set.max_rank};
  reordered_gate_ = {arena, set.multiplier, pairs, reordered_depth(set.gate), fixed_point};
  reordered_ = {arena, set.multiplier, pairs, std::max(reordered_depth(set.up), reordered_depth(set.down)),
                fixed_point};
  if (set.multiplier.interleave != nullptr && pairs > kFewPairs) {
    const auto take = [&](std::int64_t depth) {
      const std::int64_t places = Plan::most_places(pairs, set.source.experts());
      return arena.take<std::byte>(places * depth * set.multiplier.operand_size + kCacheLine);
    };
    interleaved_gate_ = interleaved_ = take(std::max(padded_depth(set.up), padded_depth(set.down)));
    if (set.gate.defined() && !interleave_alike(set.gate, set.up)) interleaved_gate_ = take(padded_depth(set.gate));
  }
  outputs_ = take_tensor(arena, DType::kF32, {tokens.count, set.top_k, set.source.hidden()});
  if (set.hooked && set.up.defined()) {
    hook_gate_up_ = take_tensor(arena, DType::kF32, {tokens.count, set.top_k, set.gate.defined() ? 2 * width : width});
    hook_activations_ = take_tensor(arena, DType::kF32, {tokens.count, set.top_k, width});
  }
}

void ExpertPass::run(const Call& call) {
  const ExpertFactors& factors = set_.shared ? call.fused.shared : call.fused.routed;
  const ExpertLookup experts = set_.shared ? ExpertLookup() : ExpertLookup(call.batch, set_.source.experts());
  plan_.build(tokens_, set_.top_k, experts, call.fused.slots);

  const bool linear = !set_.up.defined();
  const auto reads_as_they_come = [&](const Weights& weights) {
    return set_.in_fixed_point(weights) && !weights.reorders();
  };
  const bool fixed_point = reads_as_they_come(set_.gate) || reads_as_they_come(set_.up);
  parallel_for(set_.threads, tokens_.count, [&](std::int64_t token) {
    if (call.fused.masked && experts.expert_of(tokens_.first + token, 0) < 0) return;
    if (call.batch.input_scales.defined()) {
      widen_fp8(call.batch, tokens_.first + token, inputs_, token);
    } else {
      (linear ? activations_ : inputs_).set(token, {call.batch.input, tokens_.first + token});
    }
    if (fixed_point) inputs_.append_fixed_point(token, set_.source.hidden());
  });
  if (!linear) run_gate_up(call, factors);
  run_down(call, factors);
  if (call.hooks.after_down) {
    const TensorView input = linear ? call.batch.input.repeat(1) : hook_activations_;
    call.hooks.after_down({call.batch, set_.shared, input, outputs_, call.stream});
  }
}

void ExpertPass::run_gate_up(const Call& call, const ExpertFactors& factors) {
  const SlotLookup& slots = call.fused.slots;
  const Strided input_weights = set_.weight_on_input ? Strided(call.batch.routing.weights) : Strided();
  const Product gate{set_.gate,    factors.gate,    inputs_,           set_.top_k,
                     shrunk_gate_, reordered_gate_, interleaved_gate_, input_weights};
  const Product up{set_.up, factors.up, inputs_, set_.top_k, shrunk_, reordered_, interleaved_, input_weights};
  const bool gated = set_.gate.defined();
  const std::int64_t width = set_.source.width();

  reorder(gate);
  reorder(up);
  parallel_for(set_.threads, 2 * std::ssize(plan_.segments()), [&](std::int64_t index) {
    const Segment segment = plan_.segments()[index / 2];
    if (index % 2 == 0) return shrink(up, slots, segment);
    if (gated && !gate.shares_shrink(up, segment)) shrink(gate, slots, segment);
  });
  interleave(up);
  if (gate.interleaved != up.interleaved) interleave(gate);

  const TensorView& kept = set_.shared ? call.fused.shared_preactivations : call.fused.routed_preactivations;
  // A hook sees whole rows, so it splits the product from the activation.
  const bool staged = static_cast<bool>(call.hooks.after_gate_up);
  const TensorView staged_gate = staged ? hook_gate_up_.slice(2, 0, width) : TensorView();
  const TensorView staged_up = staged ? hook_gate_up_.slice(2, gated ? width : 0, width) : TensorView();
  plan_.for_each_panel(set_.threads, width, [&](const Tile& tile, std::int64_t column) {
    Sums gates[kTilePairs];
    Sums ups[kTilePairs];
    if (gated) project(gate, slots, tile, column, gates, &up);
    project(up, slots, tile, column, ups);
    if (kept.defined() && gated) keep(kept.select(2, 0), tile, column, gates);
    if (kept.defined()) keep(kept.select(2, gated ? 1 : 0), tile, column, ups);
    if (!staged) return activate(tile, column, gates, ups);
    if (gated) store(staged_gate, tile, column, gates);
    store(staged_up, tile, column, ups);
  });
  if (!staged) return;

  call.hooks.after_gate_up({call.batch, set_.shared, call.batch.input, hook_gate_up_, call.stream});
  plan_.for_each_panel(set_.threads, width, [&](const Tile& tile, std::int64_t column) {
    Sums gates[kTilePairs];
    Sums ups[kTilePairs];
    if (gated) load(staged_gate, tile, column, gates);
    load(staged_up, tile, column, ups);
    activate(tile, column, gates, ups);
  });
}

void ExpertPass::run_down(const Call& call, const ExpertFactors& factors) {
  const SlotLookup& slots = call.fused.slots;
  const Product down{set_.down, factors.down, activations_, 1, shrunk_, reordered_, interleaved_, {}};
  reorder(down);
  if (!set_.down.reorders()) append_fixed_point(set_.down, activations_);
  parallel_for(set_.threads, std::ssize(plan_.segments()),
               [&](std::int64_t index) { shrink(down, slots, plan_.segments()[index]); });
  interleave(down);
  plan_.for_each_panel(set_.threads, set_.source.hidden(), [&](const Tile& tile, std::int64_t column) {
    if (!streams_outputs_) {
      for (const Pair& pair : tile.pairs) row_of(outputs_, pair).prefetch(column);
    }
    Sums sums[kTilePairs];
    project(down, slots, tile, column, sums);
    if (!streams_outputs_) return store(outputs_, tile, column, sums);
    float* places[kTilePairs];
    for (int i = 0; i < tile.size(); ++i) places[i] = row_of(outputs_, tile.pairs[i]).floats() + column;
    set_.multiplier.stream(sums, tile.size(), places);
  });
}

// Each expert has its own order. Adapters go on reading the inputs as they came.
void ExpertPass::reorder(const Product& product) const {
  if (!product.weights.reorders()) return;
  const std::int64_t depth = product.weights.inputs();
  plan_.for_each_panel(set_.threads, depth, [&](const Tile& tile, std::int64_t column) {
    const std::span order(product.weights.quantized()->order(tile.expert()) + column, panel_width(column, depth));
    const int size = set_.multiplier.operand_size;
    for (const Pair& pair : tile.pairs) {
      (size == sizeof(float) ? pick<float> : pick<std::uint16_t>)(product.inputs[pair.index / product.pairs_per_input],
                                                                  order, product.reordered[pair.index] + column * size);
    }
  });
  append_fixed_point(product.weights, product.reordered);
}

// To the operand of each pair.
void ExpertPass::append_fixed_point(const Weights& weights, const Operands& operands) const {
  if (!set_.in_fixed_point(weights)) return;
  const std::span<const Pair> pairs = plan_.pairs();
  parallel_for(set_.threads, std::ssize(pairs),
               [&](std::int64_t index) { operands.append_fixed_point(pairs[index].index, weights.inputs()); });
}

// What the weights are multiplied by.
void ExpertPass::gather_inputs(const Product& product, const Tile& tile, const std::byte** operands) const {
  if (product.weights.reorders()) return gather(product.reordered, 1, tile.pairs, operands);
  gather(product.inputs, product.pairs_per_input, tile.pairs, operands);
}

// Null if the product reads its operands one by one.
std::byte* ExpertPass::interleaved_inputs(const Product& product, const Tile& tile) const {
  if (product.interleaved == nullptr || plan_.widest_tile() <= kFewPairs) return nullptr;
  return product.interleaved + tile.place * padded_depth(product.weights) * set_.multiplier.operand_size;
}

void ExpertPass::interleave(const Product& product) const {
  if (product.interleaved == nullptr || plan_.widest_tile() <= kFewPairs) return;
  constexpr std::int64_t kRun = 16;  // panels at a time
  const std::int64_t depth = padded_depth(product.weights);
  plan_.for_each_panel(set_.threads, ceil_div(depth, kRun), [&](const Tile& tile, std::int64_t column) {
    const std::byte* operands[kTilePairs];
    gather_inputs(product, tile, operands);
    set_.multiplier.interleave(product.weights.format(), {operands, tile.size(), interleaved_inputs(product, tile)},
                               column * kRun, std::min(depth, (column + kPanelWidth) * kRun), depth);
  });
}

// shrunk = scale * A input
void ExpertPass::shrink(const Product& product, const SlotLookup& slots, Segment segment) const {
  const LowRank update(product.factors, set_.source.dtype(), slots, segment.front().slot, segment.front().expert);
  const int size = static_cast<int>(segment.size());
  const std::byte* operands[kSegmentPairs];
  gather(product.inputs, product.pairs_per_input, segment, operands);
  for (int row = 0; row < update.rank(); row += kPanelWidth) {
    Sums sums[kSegmentPairs];
    std::fill_n(sums, size, Sums{});
    set_.multiplier.multiply(update.a(0, product.weights.inputs()).panel(row), {operands, size}, sums);
    for (int i = 0; i < size; ++i) {
      scale(sums[i], update.scale());
      product.shrunk.set(segment[i].index, row, update.rank(), sums[i]);
    }
  }
}

// sums = input weight * (W input + B shrunk) + bias
void ExpertPass::project(const Product& product, const SlotLookup& slots, const Tile& tile, std::int64_t column,
                         Sums* sums, const Product* shrunk_with) const {
  const std::byte* operands[kTilePairs];
  const Inputs inputs{operands, tile.size(), interleaved_inputs(product, tile)};
  if (inputs.interleaved == nullptr) gather_inputs(product, tile, operands);
  std::fill_n(sums, tile.size(), Sums{});
  if (const QuantizedWeights* quantized = product.weights.quantized()) {
    set_.multiplier.multiply_quantized(quantized->panel(tile.expert(), column), inputs, sums);
  } else {
    set_.multiplier.multiply(product.weights.matrix(tile.expert()).panel(column), inputs, sums);
  }

  for (const Segment segment : tile.segments) {
    const LowRank update(product.factors, set_.source.dtype(), slots, segment.front().slot, tile.expert());
    if (update.rank() == 0) continue;
    const bool shared = shrunk_with != nullptr && product.shares_shrink(*shrunk_with, segment);
    gather(shared ? shrunk_with->shrunk : product.shrunk, 1, segment, operands);
    set_.multiplier.expand(update.b(product.weights.outputs()).panel(column),
                           {operands, static_cast<int>(segment.size())}, sums + (segment.data() - tile.pairs.data()));
  }

  if (product.input_weights) {
    for (int i = 0; i < tile.size(); ++i) {
      const std::int64_t index = tile.pairs[i].index;
      scale(sums[i], product.input_weights.value(tokens_.first + index / set_.top_k, index % set_.top_k));
    }
  }
  if (product.weights.bias().defined()) {
    const Sums bias = Row(product.weights.bias(), tile.expert()).read(column);
    for (int i = 0; i < tile.size(); ++i) add(sums[i], bias);
  }
}

// `kept` is [T, k, I].
void ExpertPass::keep(const TensorView& kept, const Tile& tile, std::int64_t column, const Sums* sums) const {
  for (const Pair& pair : tile.pairs) {
    Row(kept, tokens_.first + pair.index / set_.top_k, pair.index % set_.top_k).write(column, *sums++);
  }
}

void ExpertPass::activate(const Tile& tile, std::int64_t column, const Sums* gate, Sums* up) const {
  set_.kernels.activate(set_.activation, set_.gate.defined() ? gate : nullptr, up, tile.size());
  if (set_.hooked) store(hook_activations_, tile, column, up);
  for (const Pair& pair : tile.pairs) activations_.set(pair.index, column, set_.source.width(), *up++);
}

}  // namespace moiety::cpu
