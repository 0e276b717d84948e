// Random weights, adapters and routings on the host, scaled so that every term matters.
#pragma once

#include <vector>

#include "support/tensors.hpp"

namespace moiety::test {

struct Sizes {
  std::int64_t experts = 8;
  std::int64_t hidden = 256;
  std::int64_t width = 128;
  DType dtype = DType::kBF16;
  bool gated = true;
  bool biased = false;
  std::int64_t shared_width = 0;  ///< 0 for no shared expert
  bool shared_gate = false;
  std::int64_t latent = 0;  ///< 0 for no latent projections
};

LayerWeights random_layer(Tensors& tensors, const Sizes& sizes = {});

/// On the given targets, or else on every matrix of `weights`. It changes each product by about half its size.
Adapter random_adapter(Tensors& tensors, const LayerWeights& weights, std::int64_t rank,
                       const std::vector<Target>& targets = {});

/// A token's experts are distinct, and its weights lie from 0.25 to 1.
Routing random_routing(Tensors& tensors, std::int64_t tokens, int top_k, std::int64_t experts);

}  // namespace moiety::test
