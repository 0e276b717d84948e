// The backward pass of the routed experts, or of the shared one: from the gradient of the output to those of each
// pair's input and routing weight, and of the adapters.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "backends/cpu/backward/product.hpp"
#include "core/builtin.hpp"

namespace moiety::cpu {

/// What is fixed when the layer is made. A dense product has only `down`.
struct BackwardSet {
  const BackwardKernels& kernels;
  const Multiplier& multiplier;
  DType dtype;  ///< of the adapters
  BaseWeights gate;
  BaseWeights up;
  BaseWeights down;
  TensorView down_bias;
  ExpertsConfig config;  ///< the shared expert's has a top_k of 1, and only the activation besides
  bool shared = true;
  int experts = 1;
  int max_rank = 0;
  int threads = 1;
};

/// One run of a set over some tokens.
class SetBackward {
 public:
  /// Only takes its memory from `arena`.
  SetBackward(const BackwardSet& set, Arena& arena, Tokens tokens);

  /// Writes the gradients of the routing weights and the factors.
  void run(const BackwardCall& call, bool accumulates);
  /// After `run`, adds this set's terms of one panel of an input's gradient. `token` counts from the first.
  void add_input_gradient(std::int64_t token, std::int64_t column, Sums& sums) const;

 private:
  using Pairs = std::span<const Pair>;
  using Products = std::initializer_list<const BackwardProduct*>;

  bool is_dense() const { return !set_.up.defined(); }
  int top_k() const { return set_.config.top_k; }

  void plan(const BackwardCall& call);
  void pack_token(const BackwardCall& call, std::int64_t token, bool with_input) const;
  void shrink_gradients(const SlotLookup& slots, Products products) const;
  void shrink_inputs(const SlotLookup& slots, const BackwardProduct& product) const;
  template <class Work>
  void for_each_block(std::int64_t columns, const Work& work) const;
  void add_reordered(const BackwardProduct& product, const TensorView& to, bool first) const;
  template <class Finish>
  void propagate(const SlotLookup& slots, Products products, const TensorView& partial, const Finish& finish) const;
  void differentiate_activation(const TensorView& kept, Pairs tile, Columns columns, BlockSums* sums) const;
  float weight_gradient(const BackwardCall& call, std::int64_t token, int choice) const;

  // What multiplies a pair's input and its output. The expert of a skipped pair is negative.
  struct Route {
    int expert;
    float on_input;
    float on_output;
  };

  const BackwardSet& set_;
  Tokens tokens_;
  std::int64_t pairs_;
  Plan plan_;
  Workers workers_;
  Route* routes_;
  std::span<Pairs> tiles_;  // pairs of one expert
  std::span<Pairs> runs_;   // pairs of one expert and one adapter
  BackwardProduct gate_;
  BackwardProduct up_;
  BackwardProduct down_;
  TensorView input_gradients_;      // [pairs, in] f32, without a routing weight on the input
  TensorView reordered_gradients_;  // [pairs, I] f32, if down reorders its inputs
  float* output_products_;          // for each pair and block of I: its part of output_gradient . (W + B A) h
};

}  // namespace moiety::cpu
