#pragma once

#include "support/backends.hpp"

namespace moiety::test {

/// An effect is the difference of two outputs, and smaller than they are.
inline constexpr double kEffectTolerance = 0.05;

/// Random experts and a batch for them: T = 16, E = 8, k = 2, H = 256 and I = 128, unless a test sets another scene.
class SceneTest : public BackendTest {
 protected:
  SceneTest() { set_scene({}); }
  void set_scene(const Sizes& sizes, std::int64_t tokens = 16);

  ExpertsRig make_rig() const { return {backend(), config, weights, options}; }
  LayerRig make_layer(const RouterConfig& router = {}) const { return {backend(), {router, config}, weights, options}; }
  /// By default on every matrix of the routed and the shared experts.
  Adapter make_adapter(std::int64_t rank = 8, const std::vector<Target>& targets = {}) {
    return random_adapter(tensors, {.routed = weights.routed, .shared = weights.shared}, rank, targets);
  }
  /// On the router and the latent projections too.
  Adapter make_layer_adapter(std::int64_t rank = 8, const std::vector<Target>& targets = {}) {
    return random_adapter(tensors, weights, rank, targets);
  }

  /// The tokens take these ids in turn.
  AdapterChoice in_turn(const std::vector<std::int64_t>& ids);
  Batch using_adapters(const std::vector<std::int64_t>& ids);

  /// Compares the output and the adapters' effect with the reference's. The tokens take each adapter, and none, in
  /// turn.
  void expect_like_reference(const std::vector<Adapter>& adapters);

  ExpertsConfig config{.top_k = 2};
  LayerOptions options;
  LayerWeights weights;
  Batch batch;
};

testing::AssertionResult near(const TensorView& actual, const std::vector<float>& expected, double relative_error);

}  // namespace moiety::test
