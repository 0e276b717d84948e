// The routed experts, or the shared one: from tokens to each pair's unweighted output.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/plan.hpp"
#include "backends/cpu/weights.hpp"
#include "core/builtin.hpp"

namespace moiety::cpu {

/// What is fixed when the layer is made.
struct ExpertSet {
  ExpertSet(const Problem& problem, const Kernels& kernels, bool shared);

  std::size_t copied_bytes() const { return gate.copied_bytes() + up.copied_bytes() + down.copied_bytes(); }
  void refresh() {
    for (Weights* weights : {&gate, &up, &down}) weights->refresh(threads);
  }
  bool wants_copy() const {
    return gate.wants_copy(multiplier) || up.wants_copy(multiplier) || down.wants_copy(multiplier);
  }
  void detach_quantized() {
    for (Weights* weights : {&gate, &up, &down}) weights->detach_quantized(multiplier, threads);
  }
  bool in_fixed_point(const Weights& weights) const {
    return weights.defined() && needs_fixed_point(multiplier, weights.format());
  }

  const Kernels& kernels;
  const Multiplier& multiplier;
  ExpertWeights source;
  Weights gate;
  Weights up;
  Weights down;
  Activation activation;
  bool shared;
  bool weight_on_input;
  bool hooked;
  int top_k;
  int max_rank;
  int threads;
};

/// One run of a set over some tokens.
class ExpertPass {
 public:
  /// Only takes its memory from `arena`.
  ExpertPass(const ExpertSet& set, Arena& arena, Tokens tokens);

  void run(const Call& call);
  /// [tokens, k, H] f32. Rows of skipped pairs hold anything.
  const TensorView& outputs() const { return outputs_; }

 private:
  // One of gate, up and down, in this call.
  struct Product {
    const Weights& weights;
    const Factors* factors;
    const Operands& inputs;
    int pairs_per_input;
    const Operands& shrunk;
    const Operands& reordered;  // for each pair, if the weights have their own order of inputs
    std::byte* interleaved;     // for each tile, if the kernels want that
    Strided input_weights;

    bool shares_shrink(const Product& other, Segment segment) const {
      const int slot = segment.front().slot;
      return factors != nullptr && other.factors != nullptr && shrinks_once(factors[slot], other.factors[slot]);
    }
  };

  void run_gate_up(const Call& call, const ExpertFactors& factors);
  void run_down(const Call& call, const ExpertFactors& factors);
  void reorder(const Product& product) const;
  void append_fixed_point(const Weights& weights, const Operands& operands) const;
  void gather_inputs(const Product& product, const Tile& tile, const std::byte** operands) const;
  std::byte* interleaved_inputs(const Product& product, const Tile& tile) const;
  void interleave(const Product& product) const;
  void shrink(const Product& product, const SlotLookup& slots, Segment segment) const;
  void project(const Product& product, const SlotLookup& slots, const Tile& tile, std::int64_t column, Sums* sums,
               const Product* shrunk_with = nullptr) const;
  void keep(const TensorView& kept, const Tile& tile, std::int64_t column, const Sums* sums) const;
  void activate(const Tile& tile, std::int64_t column, const Sums* gate, Sums* up) const;

  const ExpertSet& set_;
  Tokens tokens_;
  Plan plan_;
  bool streams_outputs_;
  Operands inputs_;       // for each token
  Operands activations_;  // these five for each pair
  Operands shrunk_gate_;
  Operands shrunk_;
  Operands reordered_gate_;
  Operands reordered_;
  std::byte* interleaved_gate_ = nullptr;
  std::byte* interleaved_ = nullptr;
  TensorView outputs_;
  TensorView hook_gate_up_;      // these two only with hooks: [tokens, k, 2I or I]
  TensorView hook_activations_;  // [tokens, k, I]
};

}  // namespace moiety::cpu
