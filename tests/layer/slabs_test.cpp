// Masked slabs, and the limits on SMs and workspace. None of them may change a bit of a token's output.
#include <algorithm>
#include <cmath>

#include "layer/scene.hpp"
#include "support/quantized.hpp"

namespace moiety::test {
namespace {

constexpr float kUntouched = 7;

void negate(const HookCall& call) {
  std::vector<float> values = values_of(call.values);
  for (float& value : values) value = -value;
  copy(call.values, Tensors().floats(shape_of(call.values), values));
}

class SlabTest : public SceneTest {
 protected:
  SlabTest() { set_slabs({3, 0, 5, 1}, 5); }

  /// Masked rows hold NaN, and an adapter id that names nothing.
  void set_slabs(const std::vector<std::int64_t>& slab_counts, std::int64_t slab_rows,
                 Sizes sizes = {.hidden = 136, .width = 24}) {
    counts = slab_counts;
    capacity = slab_rows;
    sizes.experts = std::ssize(counts);
    set_scene(sizes, sizes.experts * capacity);
    std::vector<std::int64_t> adapter_ids;
    for (std::int64_t row = 0; row < rows(); ++row) {
      adapter_ids.push_back(live(row) ? tensors.pick(-1, 1) : 1000);
      if (!live(row)) fill(batch.input.select(0, row), NAN);
    }
    batch = {.input = batch.input,
             .adapters = {.ids = tensors.ids({rows()}, adapter_ids)},
             .slab_counts = tensors.ids({sizes.experts}, counts)};
    adapters = {make_adapter(4), make_adapter(20)};
  }

  std::int64_t rows() const { return batch.input.shape[0]; }
  bool live(std::int64_t row) const { return row % capacity < counts[row / capacity]; }

  /// An input of E4M3 whose scales lie as DeepEP leaves them: by slab, with a slab's rows adjacent.
  void make_input_fp8() {
    Projection rounded{batch.input.repeat(0)};
    encode_randomly(tensors, rounded, {.format = WeightFormat::kFp8});
    batch.input = rounded.weight.select(0, 0);
    batch.input_scales = tensors.random(DType::kF32, {std::ssize(counts), 2, capacity}, 0.01F).transpose(1, 2);
  }

  /// The same rows with a routing.
  Batch routed() {
    std::vector<std::int64_t> ids(rows() * config.top_k, -1);
    std::vector<std::int64_t> adapter_ids = ids_of(batch.adapters.ids);
    for (std::int64_t row = 0; row < rows(); ++row) {
      (live(row) ? ids[row * config.top_k] : adapter_ids[row]) = live(row) ? row / capacity : -1;
    }
    Batch result{
        .input = batch.input,
        .routing = {tensors.ids({rows(), config.top_k}, ids), tensors.filled(DType::kF32, {rows(), config.top_k}, 1)},
        .adapters = {.ids = tensors.ids({rows()}, adapter_ids)}};
    if (batch.input_scales.defined()) result.input_scales = tensors.floats({rows(), 2}, values_of(batch.input_scales));
    return result;
  }

  TensorView run(Batch call, std::uint32_t faults = 0) {
    ExpertsRig rig = make_rig();
    for (const Adapter& adapter : adapters) rig.experts.adapters().load(adapter);
    call.output = tensors.filled(DType::kF32, shape_of(call.input), kUntouched);
    const TensorView output = tensors.clone(rig.run(call), DType::kF32);
    EXPECT_EQ(rig.experts.take_faults(), faults);
    return output;
  }

  TensorView expected() {
    const TensorView output = run(routed());
    for (std::int64_t row = 0; row < rows(); ++row) {
      if (!live(row)) fill(output.select(0, row), kUntouched);
    }
    return output;
  }

  testing::AssertionResult like_routing() {
    const TensorView wanted = expected();
    const TensorView actual = run(batch);
    if (same_bits(actual, wanted) && std::isfinite(token_error(actual, wanted))) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "error " << token_error(actual, wanted);
  }

  std::vector<std::int64_t> counts;
  std::int64_t capacity = 0;
  std::vector<Adapter> adapters;
};

TEST_P(SlabTest, GiveTheBitsOfARoutingAndLeaveOtherRows) {
  EXPECT_TRUE(like_routing());
  Batch base = batch;
  base.adapters = {};
  EXPECT_GT(token_error(run(base), run(batch)), 5 * kTolerance) << "the adapters do next to nothing";

  config = {.top_k = 1, .weight_on_input = true, .routed_scaling_factor = 2.5};
  batch.slab_counts = tensors.clone(batch.slab_counts, DType::kI64);
  batch.input = tensors.clone(batch.input, DType::kF32);
  EXPECT_TRUE(like_routing());
  set_slabs({0, 0}, 3);
  EXPECT_TRUE(like_routing());
}

TEST_P(SlabTest, OfManyRowsOrExpertsAndWithAnyHint) {
  set_slabs({700, 1, 0, 1100, 33}, 1100, {.hidden = 16, .width = 8});
  for (const std::int64_t hint : {0, 1, 1'000'000}) {
    batch.expected_pairs = hint;
    EXPECT_TRUE(like_routing()) << hint;
  }
  set_slabs(ids_of(tensors.random_ids({200}, 0, 3)), 3, {.hidden = 16, .width = 8});
  EXPECT_TRUE(like_routing());
}

TEST_P(SlabTest, TakeFp8WithScalesInEitherShape) {
  make_input_fp8();
  EXPECT_TRUE(like_routing());
  batch.input_scales = routed().input_scales;
  EXPECT_TRUE(like_routing());
}

TEST_P(SlabTest, WorkWithQuantisedWeights) {
  for (const Coding& coding : {Coding{.format = WeightFormat::kInt4, .group_size = 32, .act_order = true},
                               Coding{.format = WeightFormat::kFp8}}) {
    set_slabs({9, 0, 2}, 12, {.hidden = 256, .width = 64});
    encode_randomly(tensors, weights, {coding});
    options.fp8_activations = backend() == "cuda" && coding.format == WeightFormat::kFp8;
    EXPECT_TRUE(like_routing());
    make_input_fp8();
    EXPECT_TRUE(like_routing());
  }
}

TEST_P(SlabTest, ReachHooksAsARouting) {
  options.adapters_as_hooks = true;
  options.hooks.after_down = [&](const HookCall& call) {
    EXPECT_EQ(ids_of(call.batch.routing.ids), ids_of(routed().routing.ids));
    negate(call);
  };
  EXPECT_TRUE(like_routing());
  make_input_fp8();
  EXPECT_TRUE(like_routing());
}

TEST_P(SlabTest, RunInChunks) {
  make_input_fp8();
  const TensorView whole = expected();
  options.max_workspace_bytes = make_rig().experts.workspace_bytes(5);
  EXPECT_LE(make_rig().experts.slab_workspace_bytes(rows()), options.max_workspace_bytes);
  EXPECT_TRUE(same_bits(run(batch), whole));
}

TEST_P(SlabTest, ACountBeyondTheCapacityIsAFault) {
  for (const bool hooked : {false, true}) {
    options.adapters_as_hooks = hooked;
    const TensorView clamped = expected();
    for (const std::vector<std::int64_t>& bad : {std::vector<std::int64_t>{3, 0, 1L << 32, 1}, {3, -1, 5, 1}}) {
      Batch call = batch;
      call.slab_counts = tensors.ids({4}, bad, DType::kI64);
      if (device().kind == DeviceKind::kCuda) {
        EXPECT_TRUE(same_bits(run(call, kOverCapacity), clamped));
      } else {
        EXPECT_TRUE(throws("expected 0 to the capacity, 5", [&] { run(call); }));
      }
    }
  }
}

TEST_P(SlabTest, RefuseWhatDoesNotFitThem) {
  const auto refuses = [&](const std::string& part, const Batch& call) {
    return throws(part, [&] { make_rig().run(call); });
  };
  EXPECT_TRUE(refuses("19 rows are not 4 equal slabs",
                      {.input = batch.input.slice(0, 0, 19), .slab_counts = batch.slab_counts}));
  EXPECT_TRUE(refuses("slab_counts", {.input = batch.input, .slab_counts = batch.slab_counts.slice(0, 0, 2)}));
  EXPECT_TRUE(
      refuses("no routing", {.input = batch.input, .routing = routed().routing, .slab_counts = batch.slab_counts}));
  EXPECT_TRUE(
      refuses("expected_pairs", {.input = batch.input, .slab_counts = batch.slab_counts, .expected_pairs = -1}));
  config.no_combine = true;
  EXPECT_TRUE(refuses("no_combine", batch));
  config.no_combine = false;
  set_slabs(counts, capacity, {.hidden = 16, .width = 8, .shared_width = 8});
  EXPECT_TRUE(refuses("shared expert", batch));
}

MOIETY_ON_EVERY_BACKEND(SlabTest);

class LimitTest : public SceneTest {
 protected:
  LimitTest() { set_scene({.hidden = 40, .width = 24, .shared_width = 16}, kTokens); }

  AdapterChoice requests() {
    return {.seg_indptr = tensors.ids({4}, {2, 9, 30, kTokens}), .req_to_lora = tensors.ids({3}, {0, -1, 0})};
  }

  static constexpr std::int64_t kTokens = 41;
};

TEST_P(LimitTest, ACappedWorkspaceOrFewSmsChangeNoBit) {
  const Adapter adapter = make_adapter();
  batch.shared_weights = tensors.random(DType::kF32, {kTokens});
  int calls = 0;
  const auto run = [&](const LayerOptions& chosen) {
    ExpertsRig rig(backend(), config, weights, chosen);
    rig.experts.adapters().load(adapter);
    if (chosen.max_workspace_bytes > 0) {
      EXPECT_LE(rig.experts.workspace_bytes(1'000'000), chosen.max_workspace_bytes);
    }
    Batch in_place = batch;
    in_place.output = in_place.input = rig.tensors.clone(batch.input, batch.input.dtype, device());
    calls = 0;
    return tensors.clone(rig.run(in_place), DType::kF32);
  };
  for (const bool hooked : {false, true}) {
    options.adapters_as_hooks = hooked;
    if (hooked) options.hooks.after_down = [&](const HookCall& call) { calls += call.shared ? 0 : 1; };
    LayerOptions limited = options;
    limited.max_sms = 2;
    limited.max_workspace_bytes = make_rig().experts.workspace_bytes(12) + 999;
    for (const AdapterChoice& choice : {in_turn({0, -1, 0}), requests()}) {
      batch.adapters = choice;
      const TensorView whole = run(options);
      EXPECT_TRUE(same_bits(run(limited), whole));
      EXPECT_EQ(calls, hooked ? 4 : 0);
    }
  }
}

TEST_P(LimitTest, AWholeLayerKeepsToTheCap) {
  set_scene({.hidden = 40, .width = 24, .shared_width = 16, .shared_gate = true, .latent = 16}, kTokens);
  const Adapter adapter = make_layer_adapter();
  const auto run = [&] {
    LayerRig rig = make_layer();
    rig.layer.adapters().load(adapter);
    return tensors.clone(rig.run({.input = batch.input, .adapters = requests()}), DType::kF32);
  };
  const TensorView whole = run();
  options.max_workspace_bytes = make_layer().layer.workspace_bytes(20);
  EXPECT_LE(make_layer().layer.workspace_bytes(kTokens), options.max_workspace_bytes);
  EXPECT_TRUE(same_bits(run(), whole));
}

TEST_P(LimitTest, ALayerRoutesALongBatchInChunks) {
  constexpr std::int64_t kLong = 1001;
  set_scene({.hidden = 64, .width = 8, .shared_width = 8, .shared_gate = true, .latent = 16}, kLong);
  options.max_rank = 8;
  const Adapter adapter = make_layer_adapter();
  const LayerBatch call{
      .input = batch.input,
      .adapters = {.seg_indptr = tensors.ids({3}, {5, 500, 900}), .req_to_lora = tensors.ids({2}, {0, -1})}};
  LayerRig whole = make_layer();
  options.max_workspace_bytes = kLong * 64 * sizeof(float);  // less than the shared expert's addend alone
  LayerRig capped = make_layer();
  for (LayerRig* rig : {&whole, &capped}) rig->layer.adapters().load(adapter);
  EXPECT_EQ(capped.layer.workspace_bytes(1'000'000), options.max_workspace_bytes);
  EXPECT_TRUE(same_bits(capped.run(call), whole.run(call)));
  EXPECT_TRUE(same_bits(capped.route(call).weights, whole.route(call).weights));
}

TEST_P(LimitTest, ThatCannotBeKeptAreRefused) {
  options.max_workspace_bytes = 300;
  EXPECT_TRUE(throws("max_workspace_bytes: it is 300", [&] { make_rig(); }));
  options.max_sms = -1;
  EXPECT_TRUE(throws("max_sms", [&] { make_rig(); }));
}

MOIETY_ON_EVERY_BACKEND(LimitTest);

}  // namespace
}  // namespace moiety::test
