#include "support/problems.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "layer/compute/layer_rules.hpp"

namespace moiety::test {
namespace {

// Its products with unit inputs have unit size.
TensorView random_matrix(Tensors& tensors, DType dtype, const Shape& shape) {
  return tensors.random(dtype, shape, 1 / std::sqrt(static_cast<float>(shape.back())));
}

Projection random_projection(Tensors& tensors, const Sizes& sizes, const Shape& shape) {
  return {random_matrix(tensors, sizes.dtype, shape),
          sizes.biased ? tensors.random(sizes.dtype, {shape[0], shape[1]}, 0.5F) : TensorView()};
}

ExpertWeights random_experts(Tensors& tensors, const Sizes& sizes, std::int64_t experts, std::int64_t hidden,
                             std::int64_t width) {
  return {sizes.gated ? random_projection(tensors, sizes, {experts, width, hidden}) : Projection(),
          random_projection(tensors, sizes, {experts, width, hidden}),
          random_projection(tensors, sizes, {experts, hidden, width})};
}

}  // namespace

LayerWeights random_layer(Tensors& tensors, const Sizes& sizes) {
  LayerWeights weights;
  weights.router.weight = random_matrix(tensors, sizes.dtype, {sizes.experts, sizes.hidden});
  weights.routed =
      random_experts(tensors, sizes, sizes.experts, sizes.latent > 0 ? sizes.latent : sizes.hidden, sizes.width);
  if (sizes.shared_width > 0) weights.shared = random_experts(tensors, sizes, 1, sizes.hidden, sizes.shared_width);
  if (sizes.shared_gate) weights.router.shared_gate = random_matrix(tensors, sizes.dtype, {1, sizes.hidden});
  if (sizes.latent > 0) {
    weights.latent_in = random_projection(tensors, sizes, {1, sizes.latent, sizes.hidden});
    weights.latent_out = random_projection(tensors, sizes, {1, sizes.hidden, sizes.latent});
  }
  return weights;
}

Adapter random_adapter(Tensors& tensors, const LayerWeights& weights, std::int64_t rank,
                       const std::vector<Target>& targets) {
  const AdapterRules rules = adapter_rules_of(weights, {});
  Adapter adapter;
  for (int index = 0; index < kTargets; ++index) {
    const MatrixShape& matrix = rules.targets[index];
    const auto target = static_cast<Target>(index);
    if (matrix.experts == 0 || (!targets.empty() && std::ranges::count(targets, target) == 0)) continue;
    adapter[target] = {random_matrix(tensors, rules.dtype, {matrix.experts, rank, matrix.in}),
                       random_matrix(tensors, rules.dtype, {matrix.experts, matrix.out, rank}), 0.5F};
  }
  return adapter;
}

Routing random_routing(Tensors& tensors, std::int64_t tokens, int top_k, std::int64_t experts) {
  std::vector<std::int64_t> deck(experts);
  std::iota(deck.begin(), deck.end(), 0);
  std::vector<std::int64_t> ids;
  std::vector<float> weights;
  for (std::int64_t token = 0; token < tokens; ++token) {
    for (int choice = 0; choice < top_k; ++choice) {
      std::swap(deck[choice], deck[tensors.pick(choice, experts - 1)]);
      ids.push_back(deck[choice]);
      weights.push_back(static_cast<float>(tensors.pick(250, 1000)) / 1000);
    }
  }
  return {tensors.ids({tokens, top_k}, ids), tensors.floats({tokens, top_k}, weights)};
}

}  // namespace moiety::test
