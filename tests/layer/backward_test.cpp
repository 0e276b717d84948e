// The contracts of a backward pass. tests/properties holds the experts' gradients to the reference's.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "moiety/linear.hpp"
#include "support/backends.hpp"
#include "support/quantized.hpp"

namespace moiety::test {
namespace {

constexpr std::int64_t kStepTokens = 40;
constexpr Sizes kStepSizes{.experts = 6, .hidden = 72, .width = 40, .shared_width = 24, .shared_gate = true};

// Dirty f32 tensors of the shapes of an adapter's factors.
AdapterGradients room_for(Tensors& tensors, Device device, int id, const Adapter& adapter) {
  AdapterGradients gradients{id};
  for (int target = 0; target < kTargets; ++target) {
    const Lora& lora = adapter.targets[target];
    if (!lora.defined()) continue;
    gradients.factors.targets[target] = {tensors.dirty(DType::kF32, shape_of(lora.a), device),
                                         tensors.dirty(DType::kF32, shape_of(lora.b), device)};
  }
  return gradients;
}

std::vector<TensorView> views_of(const Adapter& adapter) {
  std::vector<TensorView> views;
  for (const Lora& lora : adapter.targets) {
    if (lora.defined()) views.insert(views.end(), {lora.a, lora.b});
  }
  return views;
}

bool all_zeros(const TensorView& view) { return std::ranges::count(values_of(view), 0.F) == view.elements(); }

double inner_product(const TensorView& first, const TensorView& second) {
  const std::vector<float> values = values_of(first);
  return std::inner_product(values.begin(), values.end(), values_of(second).begin(), 0.0);
}

// A `Layer` with one adapter on every matrix, and one batch. Every back end gets the same values.
struct LayerStep {
  LayerStep(const std::string& backend, const RouterConfig& router, Sizes sizes = kStepSizes, LayerOptions options = {})
      : device(device_of(backend)),
        weights(draw_weights(sizes)),
        adapter(random_adapter(tensors, weights, 8)),
        rig(backend, {router, {.top_k = 3}}, weights, std::move(options)),
        batch{.input = draw({kStepTokens, sizes.hidden}, sizes.dtype),
              .adapters = {tensors.to(device, tensors.random_ids({kStepTokens}, -1, 0))},
              .output = room({kStepTokens, sizes.hidden})},
        factors(room_for(tensors, device, 0, adapter)),
        gradients{.output = draw({kStepTokens, sizes.hidden}, sizes.dtype),
                  .input = room({kStepTokens, sizes.hidden}),
                  .adapters = {&factors, 1}} {
    rig.layer.adapters().replace(0, adapter);
  }

  LayerWeights draw_weights(const Sizes& sizes) {
    LayerWeights drawn = random_layer(tensors, sizes);
    drawn.router.bias = tensors.random(DType::kF32, {sizes.experts}, 0.5F);
    drawn.router.expert_scale = tensors.random(DType::kF32, {sizes.experts});
    return drawn;
  }
  TensorView draw(const Shape& shape, DType dtype = DType::kF32) {
    return tensors.to(device, tensors.random(dtype, shape));
  }
  TensorView room(const Shape& shape) { return tensors.dirty(DType::kF32, shape, device); }

  void forward() {
    const std::int64_t tokens = batch.input.shape[0];
    saved = rig.layer.forward_for_backward(batch, tensors.workspace(rig.layer.saved_bytes(tokens), device),
                                           tensors.workspace(rig.layer.workspace_bytes(tokens), device));
  }
  void backward() {
    rig.layer.backward(saved, batch, gradients,
                       tensors.workspace(rig.layer.backward_workspace_bytes(kStepTokens), device));
  }
  void run() {
    forward();
    backward();
  }

  Tensors tensors;
  Device device;
  LayerWeights weights;
  Adapter adapter;
  LayerRig rig;
  LayerBatch batch;
  AdapterGradients factors;
  LayerGradients gradients;
  Saved saved;
};

std::vector<RouterConfig> every_scoring() {
  std::vector<RouterConfig> configs;
  for (int scoring = 0; scoring <= static_cast<int>(Scoring::kSqrtSoftplus); ++scoring) {
    configs.push_back({.scoring = static_cast<Scoring>(scoring), .jitter = 0.4F});
    // Plain scores may sum to nearly nothing.
    const bool renormalize = configs.back().scoring != Scoring::kPlain;
    configs.push_back({.scoring = configs.back().scoring, .renormalize = renormalize, .soft_cap = 2, .jitter = 0.4F});
  }
  return configs;
}

// The reference against its own forward: a gradient gives the change of the loss along any direction.
TEST(ReferenceBackward, AgreesWithFiniteDifferences) {
  bool latent = false;
  for (const RouterConfig& router : every_scoring()) {
    latent = !latent;
    LayerStep step("reference", router, {6, 12, 10, DType::kF32, true, true, 7, true, latent ? 9 : 0});
    step.rig.layer.adapters().attach(0, step.adapter);
    step.gradients.logits = step.draw({kStepTokens, 6});
    step.run();
    const auto loss = [&] {
      const TensorView logits = step.room({kStepTokens, 6});
      step.forward();
      step.rig.layer.logits(step.saved, logits);
      return inner_product(step.batch.output, step.gradients.output) + inner_product(logits, step.gradients.logits);
    };
    std::vector<TensorView> values = views_of(step.adapter);
    std::vector<TensorView> gradients = views_of(step.factors.factors);
    values.push_back(step.batch.input);
    gradients.push_back(step.gradients.input);
    for (std::size_t i = 0; i < values.size(); ++i) {
      constexpr float kStep = 3e-5F;  // so short that no token changes its experts
      const std::vector<float> before = values_of(values[i]);
      const TensorView direction = step.draw(shape_of(values[i]));
      const auto loss_at = [&](float distance) {
        std::vector<float> moved = values_of(direction);
        for (std::size_t j = 0; j < moved.size(); ++j) moved[j] = before[j] + distance * moved[j];
        copy(values[i], step.tensors.floats(shape_of(values[i]), moved));
        return loss();
      };
      const double slope = (loss_at(kStep) - loss_at(-kStep)) / (2 * kStep);
      copy(values[i], step.tensors.floats(shape_of(values[i]), before));
      EXPECT_NEAR(slope, inner_product(gradients[i], direction),
                  0.01 * std::sqrt(inner_product(gradients[i], gradients[i])) + 0.2)
          << "scoring " << static_cast<int>(router.scoring) << ", tensor " << i;
    }
  }
}

class BackwardOfRouting : public BackendTest {};
MOIETY_ON_FAST_BACKENDS(BackwardOfRouting);

// The norm of the error over that of `expected`.
double whole_error(const TensorView& actual, const TensorView& expected) {
  return token_error(actual.repeat(0), expected.repeat(0));
}

TEST_P(BackwardOfRouting, ReachesGivenLogitsWithEveryScoring) {
  for (const RouterConfig& router : every_scoring()) {
    LayerStep step(backend(), router);
    LayerStep expected("reference", router);
    for (LayerStep* each : {&step, &expected}) {
      each->batch.router_logits = each->draw({kStepTokens, kStepSizes.experts}, DType::kBF16);
      each->gradients.logits = each->draw({kStepTokens, kStepSizes.experts});
      each->gradients.router_logits = each->room({kStepTokens, kStepSizes.experts});
      each->run();
    }
    EXPECT_LT(whole_error(step.gradients.router_logits, expected.gradients.router_logits), kTolerance);
    EXPECT_LT(whole_error(step.gradients.input, expected.gradients.input), kTolerance);
    EXPECT_TRUE(all_zeros(step.factors.factors[Target::kRouter].a) &&
                all_zeros(step.factors.factors[Target::kRouter].b));
  }
}

TEST_P(BackwardOfRouting, ReachesReplayedWeights) {
  LayerStep step(backend(), {});
  LayerStep expected("reference", {});
  for (LayerStep* each : {&step, &expected}) {
    each->batch.replay = each->tensors.to(each->device, random_routing(each->tensors, kStepTokens, 3, 6));
    each->gradients.replay_weights = each->room({kStepTokens, 3});
    each->run();
  }
  EXPECT_LT(whole_error(step.gradients.replay_weights, expected.gradients.replay_weights), kTolerance);
  EXPECT_LT(token_error(step.gradients.input, expected.gradients.input), kTolerance);
  EXPECT_TRUE(all_zeros(step.factors.factors[Target::kRouter].a));
  EXPECT_FALSE(all_zeros(step.factors.factors[Target::kSharedExpertGate].a));
  EXPECT_TRUE(throws("replayed", [&] { step.rig.layer.logits(step.saved, step.room({kStepTokens, 6})); }));
}

class Backward : public BackendTest {};
MOIETY_ON_EVERY_BACKEND(Backward);

TEST_P(Backward, RecordsTheRoutingAndFollowsMovedMemory) {
  LayerStep step(backend(), {});
  step.batch.record = {step.tensors.dirty(DType::kI64, {kStepTokens, 3}, device()), step.room({kStepTokens, 3})};
  step.run();
  EXPECT_EQ(ids_of(step.batch.record.ids), ids_of(step.rig.route({step.batch.input, step.batch.adapters}).ids));
  const TensorView first = tensors.clone(step.gradients.input, DType::kF32);

  const auto bytes = [&](Workspace memory) {
    return TensorView::contiguous(memory.data, DType::kU8, device(), {static_cast<std::int64_t>(memory.bytes)});
  };
  const Workspace old = std::exchange(step.saved.memory, tensors.workspace(step.saved.memory.bytes, device()));
  copy(bytes(step.saved.memory), bytes(old));
  copy(bytes(old), bytes(tensors.workspace(old.bytes, device())));
  step.backward();
  EXPECT_TRUE(same_bits(step.gradients.input, first));
}

TEST_P(Backward, RefusesALayerThatHasChangedSinceTheForward) {
  LayerStep step(backend(), {});
  AdapterPool& pool = step.rig.layer.adapters();
  step.forward();
  pool.replace(1, step.adapter);  // no token of the forward can have had it
  pool.unload(1);
  step.backward();

  pool.replace(0, step.adapter);
  EXPECT_TRUE(throws("replaced or unloaded since the forward", [&] { step.backward(); }));
  step.forward();
  pool.unload(0);
  pool.replace(1, step.adapter);
  EXPECT_TRUE(throws("replaced or unloaded since the forward", [&] { step.backward(); }));
  pool.replace(0, step.adapter);
  step.forward();
  const TensorView& bias = step.rig.layer.weights().router.bias;
  step.rig.layer.update_weights(std::array{WeightUpdate{bias, step.draw(shape_of(bias))}});
  EXPECT_TRUE(throws("weights have changed since the forward", [&] { step.backward(); }));

  LayerStep other(backend(), {});
  other.forward();
  step.saved = other.saved;
  EXPECT_TRUE(throws("no forward of this layer", [&] { step.backward(); }));
}

TEST_P(Backward, OfNoTokensGivesZeros) {
  LayerStep step(backend(), {});
  for (TensorView* view : {&step.batch.input, &step.batch.adapters.ids, &step.batch.output, &step.gradients.output,
                           &step.gradients.input}) {
    *view = view->slice(0, 0, 0);
  }
  step.run();
  EXPECT_TRUE(std::ranges::all_of(views_of(step.factors.factors), all_zeros));
}

// Were W + B A formed in bf16, an update of a thousandth of W would be lost. Training starts with such updates.
TEST_P(Backward, FeelsAnUpdateFarBelowTheWeightsPrecision) {
  const auto effect_of = [&](float scale) {
    LayerStep step(backend(), {});
    Adapter adapter;
    adapter[Target::kDown] = step.adapter[Target::kDown];
    adapter[Target::kDown].scale *= scale;
    step.rig.layer.adapters().replace(0, adapter);
    step.factors = room_for(step.tensors, device(), 0, adapter);
    step.run();
    std::vector<float> effect = values_of(step.batch.output);
    step.batch.adapters = {};
    step.forward();
    std::ranges::transform(effect, values_of(step.batch.output), effect.begin(), std::minus());
    std::vector<float> gradient = values_of(step.factors.factors[Target::kDown].b);
    for (std::vector<float>* values : {&effect, &gradient}) {
      for (float& value : *values) value /= scale;
    }
    return std::array{tensors.floats({1, std::ssize(effect)}, effect),
                      tensors.floats({1, std::ssize(gradient)}, gradient)};
  };
  const auto [large_effect, large_gradient] = effect_of(1);
  const auto [small_effect, small_gradient] = effect_of(0x1p-10F);
  EXPECT_LT(token_error(small_gradient, large_gradient), kTolerance);
  // A GPU rounds each expert's output to the weights' type, so there the update survives only on average.
  const double kept = inner_product(small_effect, large_effect) / inner_product(large_effect, large_effect);
  EXPECT_NEAR(kept, 1, is_gpu(backend()) ? 0.3 : kTolerance);
}

// A GPU reports them later, and keeps them from the other tokens.
TEST_P(Backward, KeepsBadIdsFromOtherTokens) {
  for (const bool bad_expert : {false, true}) {
    LayerStep step(backend(), {});
    step.batch.replay = step.tensors.to(device(), random_routing(step.tensors, kStepTokens, 3, 6));
    copy(step.batch.adapters.ids.slice(0, 5, 1), tensors.ids({1}, {-1}));
    step.run();
    const TensorView input = tensors.clone(step.gradients.input, DType::kF32);
    const TensorView down = tensors.clone(step.factors.factors[Target::kDown].b, DType::kF32);

    copy((bad_expert ? step.batch.replay.ids.select(1, 1) : step.batch.adapters.ids).slice(0, 5, 1),
         tensors.ids({1}, {77}));
    if (!is_gpu(backend())) {
      EXPECT_TRUE(throws("77", [&] { step.backward(); }));
      continue;
    }
    step.backward();
    EXPECT_EQ(step.rig.layer.take_faults(), bad_expert ? kBadExpertId : kBadAdapterId);
    EXPECT_TRUE(spoils_only(step.gradients.input, input, {5}));
    EXPECT_LT(token_error(step.factors.factors[Target::kDown].b, down), 1e-4);
  }
}

TEST(BackwardRefuses, WhatDoesNotFitTheForward) {
  const auto refuses = [](const char* message, const std::function<void(LayerStep&)>& spoil) {
    LayerStep step("cpu", {});
    step.forward();
    spoil(step);
    EXPECT_TRUE(throws(message, [&] { step.backward(); })) << message;
  };
  refuses("output_gradient: expected a tensor", [](LayerStep& step) { step.gradients.output = {}; });
  refuses("input_gradient: it overlaps", [](LayerStep& step) { step.gradients.input = step.gradients.output; });
  refuses("has no replay", [](LayerStep& step) { step.gradients.replay_weights = step.room({kStepTokens, 3}); });
  refuses("just if the forward's", [](LayerStep& step) { step.batch.router_logits = step.draw({kStepTokens, 6}); });
  refuses("see saved_bytes", [](LayerStep& step) { --step.saved.memory.bytes; });
  refuses("no adapter is loaded with id 3", [](LayerStep& step) { step.factors.id = 3; });
  refuses("gradients.up.b: expected shape [6, 40, 8]", [](LayerStep& step) {
    step.factors.factors[Target::kUp].b = step.room({1, 40, 8});
  });
  refuses("does not update latent_in", [](LayerStep& step) {
    step.factors.factors[Target::kLatentIn].a = step.room({1, 8, 72});
  });
  refuses("the forward had 40", [](LayerStep& step) {
    step.batch = {.input = step.batch.input.slice(0, 0, 7)};
    step.gradients = {.output = step.gradients.output.slice(0, 0, 7)};
  });
  refuses("start at the same address",
          [](LayerStep& step) { step.factors.factors[Target::kUp].b = step.factors.factors[Target::kGate].b; });
  refuses("give both one view", [](LayerStep& step) {
    step.adapter[Target::kUp].a = step.adapter[Target::kGate].a;
    step.rig.layer.adapters().replace(0, step.adapter);
    step.forward();
  });
  std::vector<AdapterGradients> twice;
  refuses("given twice", [&](LayerStep& step) { step.gradients.adapters = twice = {step.factors, step.factors}; });

  LayerStep step("cpu", {});
  step.batch.output = step.batch.input;
  EXPECT_TRUE(throws("which the backward will read", [&] { step.forward(); }));

  step.batch.output = step.room({kStepTokens, kStepSizes.hidden});
  const Layer& layer = step.rig.layer;
  const Workspace both = step.tensors.workspace(layer.backward_workspace_bytes(kStepTokens));
  EXPECT_TRUE(throws("overlaps the saved memory", [&] { layer.forward_for_backward(step.batch, both, both); }));
  step.saved = layer.forward_for_backward(step.batch, both, step.tensors.workspace(layer.workspace_bytes(kStepTokens)));
  EXPECT_TRUE(
      throws("overlaps the saved memory", [&] { layer.backward(step.saved, step.batch, step.gradients, both); }));
}

TEST(BackwardRefuses, HooksAndSlabs) {
  LayerOptions options;
  options.hooks.after_down = [](const HookCall& /*call*/) {};
  LayerStep hooked("cpu", {}, kStepSizes, options);
  EXPECT_EQ(hooked.rig.layer.why_not_differentiable(), "it has hooks");
  EXPECT_TRUE(throws(
      "no backward pass, as it has hooks", [&] { hooked.forward(); }, ErrorCode::kUnsupported));

  const Experts experts({.top_k = 1}, hooked.weights.routed);
  const Batch slabs{.input = hooked.batch.input, .slab_counts = hooked.tensors.random_ids({6}, 0, 1)};
  EXPECT_TRUE(throws(
      "slabs have no backward", [&] { experts.forward_for_backward(slabs, {}, {}); }, ErrorCode::kUnsupported));
}

// A `Linear` of three outputs with two adapters, of which the second leaves the middle output alone.
struct LinearStep {
  static constexpr std::int64_t kTokens = 300;
  static constexpr std::array<std::int64_t, 3> kOuts{288, 40, 67};

  LinearStep(const std::string& backend, const Coding& coding, std::size_t cap = 0, std::int64_t in = 264)
      : device(device_of(backend)) {
    std::array<Adapter, 2> adapters;
    for (std::size_t i = 0; i < kOuts.size(); ++i) {
      Projection projection{tensors.random(DType::kBF16, {1, kOuts[i], in}, 0.06F)};
      if (coding.format != WeightFormat::kPlain) encode_randomly(tensors, projection, coding);
      weights.push_back(tensors.to(device, projection));
      for (std::size_t id = 0; id < (i == 1 ? 1 : 2); ++id) {
        const std::int64_t rank = id == 0 ? 16 : 37;
        adapters[id].targets[i] = {tensors.random(DType::kBF16, {1, rank, in}, 0.06F),
                                   tensors.random(DType::kBF16, {1, kOuts[i], rank}, 0.2F), 0.7F};
      }
      gradients.outputs[i] = tensors.to(device, tensors.random(DType::kBF16, {kTokens, kOuts[i]}));
    }
    linear.emplace(weights, Options{.backend = backend, .max_adapters = 2, .max_rank = 37, .max_workspace_bytes = cap});
    for (int id = 0; id < 2; ++id) {
      linear->adapters().replace(id, adapters[id]);
      factors.push_back(room_for(tensors, device, id, adapters[id]));
    }
    batch = {.input = tensors.to(device, tensors.random(DType::kBF16, {kTokens, in})),
             .adapters = {tensors.to(device, tensors.random_ids({kTokens}, -1, 1))}};
    gradients.input = tensors.dirty(DType::kF32, {kTokens, in}, device);
    gradients.adapters = factors;
    saved = linear->save();
  }

  void backward(bool of_update) {
    const Workspace workspace = tensors.workspace(linear->backward_workspace_bytes(kTokens), device);
    of_update ? linear->backward_of_update(saved, batch, gradients, workspace)
              : linear->backward(saved, batch, gradients, workspace);
  }

  void expect_like(const LinearStep& expected) const {
    EXPECT_LT(token_error(gradients.input, expected.gradients.input), kTolerance);
    for (int id = 0; id < 2; ++id) {
      const std::vector<TensorView> views = views_of(factors[id].factors);
      for (std::size_t i = 0; i < views.size(); ++i) {
        EXPECT_LT(token_error(views[i], views_of(expected.factors[id].factors)[i]), kTolerance) << id << " " << i;
      }
    }
  }

  Tensors tensors;
  Device device;
  std::vector<Projection> weights;
  std::optional<Linear> linear;
  LinearBatch batch;
  std::vector<AdapterGradients> factors;
  LinearGradients gradients;
  Saved saved;
};

// A Linear is linear in its input, so <gradient of the outputs, outputs> = <gradient of the input, input>.
TEST(ReferenceBackward, OfALinearIsTheTransposeOfItsForward) {
  for (const bool of_update : {false, true}) {
    LinearStep step("reference", {});
    for (int i = 0; i < 3; ++i)
      step.batch.outputs[i] = step.tensors.filled(DType::kF32, shape_of(step.gradients.outputs[i]), 0);
    const Workspace workspace = step.tensors.workspace(step.linear->workspace_bytes(LinearStep::kTokens));
    of_update ? step.linear->add_update(step.batch, workspace) : step.linear->forward(step.batch, workspace);
    step.backward(of_update);
    double loss = 0;
    for (int i = 0; i < 3; ++i) loss += inner_product(step.batch.outputs[i], step.gradients.outputs[i]);
    EXPECT_NEAR(inner_product(step.batch.input, step.gradients.input), loss, 1e-2);
  }
}

class BackwardOfLinear : public BackendTest {};
MOIETY_ON_FAST_BACKENDS(BackwardOfLinear);

TEST_P(BackwardOfLinear, IsTheReferences) {
  for (const Coding& coding : {Coding(), coding_called("int4_act_order"), coding_called("fp8_block")}) {
    LinearStep expected("reference", coding);
    LinearStep step(backend(), coding);
    LinearStep in_chunks(
        backend(), coding,
        std::max(step.linear->backward_workspace_bytes(100), step.linear->workspace_bytes(100)) + 4096);
    for (const bool of_update : {false, true}) {
      if (of_update && coding.format != WeightFormat::kPlain) continue;
      for (LinearStep* each : {&expected, &step, &in_chunks}) each->backward(of_update);
      step.expect_like(expected);
      in_chunks.expect_like(expected);
    }
  }
}

// A loaded layer frees its quantised weights once the back end has packed or reordered them.
TEST_P(BackwardOfLinear, ReadsOnlyItsOwnCopyOfReleasedWeights) {
  constexpr std::int64_t kPackable = 384;
  for (const char* name : {"int4", "int4_act_order", "fp8_block", "nvfp4"}) {
    SCOPED_TRACE(name);
    LinearStep expected(backend(), coding_called(name), 0, kPackable);
    LinearStep step(backend(), coding_called(name), 0, kPackable);
    for (int i = 0; i < 3; ++i) {
      if (!step.linear->release_quantized_weights(i)) continue;
      for (const TensorView& view : {step.weights[i].weight, step.weights[i].quantization.scales}) {
        copy(view, step.tensors.dirty(view.dtype, shape_of(view), device()));
      }
    }
    for (LinearStep* each : {&expected, &step}) each->backward(false);
    EXPECT_TRUE(same_bits(step.gradients.input, expected.gradients.input));
  }
}

TEST_P(BackwardOfLinear, CountsAMissingGradientAsZeros) {
  LinearStep expected(backend(), {});
  fill(expected.gradients.outputs[0], 0);
  expected.backward(false);
  LinearStep step(backend(), {});
  step.gradients.outputs[0] = {};
  step.backward(false);
  step.expect_like(expected);

  step.gradients.outputs = {};
  step.backward(false);
  EXPECT_TRUE(all_zeros(step.gradients.input));
  step.linear->adapters().unload(1);
  EXPECT_TRUE(throws("since the forward", [&] { step.backward(true); }));
}

}  // namespace
}  // namespace moiety::test
