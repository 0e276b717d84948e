// Hooks, and back ends that users register.
#include <algorithm>
#include <stdexcept>

#include "backends/backends.hpp"
#include "layer/scene.hpp"
#include "moiety/backend.hpp"

namespace moiety::test {
namespace {

// Through the host, so that it works on any device.
void scale(const TensorView& values, float factor) {
  std::vector<float> scaled = values_of(values);
  for (float& value : scaled) value *= factor;
  copy(values, Tensors().floats(shape_of(values), scaled));
}

using HookTest = SceneTest;

TEST_P(HookTest, AreCalledInOrderWithTheDocumentedShapes) {
  set_scene({.shared_width = 40});
  using Seen = std::tuple<bool, Shape, Shape>;
  std::vector<Seen> seen;
  options.hooks.after_gate_up = options.hooks.after_down = [&](const HookCall& call) {
    EXPECT_EQ(call.values.dtype, DType::kF32);
    EXPECT_EQ(call.values.device, device());
    seen.emplace_back(call.shared, shape_of(call.input), shape_of(call.values));
  };
  const TensorView hooked = tensors.clone(make_rig().run(batch), DType::kF32);
  std::ranges::stable_sort(seen, {}, [](const Seen& one) { return std::get<0>(one); });
  EXPECT_EQ(seen, (std::vector<Seen>{{false, {16, 256}, {16, 2, 256}},
                                     {false, {16, 2, 128}, {16, 2, 256}},
                                     {true, {16, 256}, {16, 1, 80}},
                                     {true, {16, 1, 40}, {16, 1, 256}}}));
  EXPECT_LE(token_error(hooked, ExpertsRig("reference", config, weights).run(batch)), kTolerance);
}

TEST_P(HookTest, ChangeValuesThatHoldTheBiasAndTheAdapter) {
  set_scene({.biased = true, .shared_width = 40});
  const Adapter adapter = make_adapter(8, {Target::kGate, Target::kUp, Target::kDown, Target::kSharedDown});
  options.hooks.after_gate_up = [](const HookCall& call) {
    if (!call.shared) scale(call.values.slice(2, 0, 128), -1);
  };
  options.hooks.after_down = [](const HookCall& call) { scale(call.values, call.shared ? 4 : 1); };
  std::vector<TensorView> outputs;
  for (const bool as_hooks : {false, true}) {
    options.adapters_as_hooks = as_hooks;
    ExpertsRig rig = make_rig();
    outputs.push_back(tensors.clone(rig.run(using_adapters({rig.experts.adapters().load(adapter), -1})), DType::kF32));
  }

  for (const TensorView& tensor : {weights.routed.gate.weight, weights.routed.gate.bias, adapter[Target::kGate].b}) {
    scale(tensor, -1);
  }
  for (const TensorView& tensor :
       {weights.shared.down.weight, weights.shared.down.bias, adapter[Target::kSharedDown].b}) {
    scale(tensor, 4);
  }
  ExpertsRig reference("reference", config, weights);
  const TensorView expected = reference.run(using_adapters({reference.experts.adapters().load(adapter), -1}));
  for (const TensorView& output : outputs) EXPECT_LE(token_error(output, expected), kTolerance);
}

TEST_P(HookTest, AfterDownRunsBeforeTheWeightsAndSkippedRowsAreNotRead) {
  options.hooks.after_down = [](const HookCall& call) { fill(call.values, 2); };
  batch.routing = {tensors.ids({2}, {-1, 5}).repeat(0, 16), tensors.floats({2}, {0.5, 0.25}).repeat(0, 16)};
  EXPECT_EQ(token_error(make_rig().run(batch), tensors.filled(DType::kF32, {16, 256}, 0.5)), 0);
}

TEST_P(HookTest, AnExceptionReachesTheCallerAndLeavesTheLayerUsable) {
  bool failing = true;
  options.hooks.after_gate_up = [&](const HookCall& /*call*/) {
    if (failing) throw std::logic_error("from the hook");
  };
  ExpertsRig rig = make_rig();
  EXPECT_THROW(rig.run(batch), std::logic_error);
  failing = false;
  rig.experts.adapters().load({});
  EXPECT_LE(token_error(rig.run(batch), ExpertsRig("reference", config, weights).run(batch)), kTolerance);
}

TEST_P(HookTest, MayRunAnotherLayerButNotTheirOwn) {
  LayerRig other = make_layer();
  std::function<void()> action;
  options.hooks.after_down = [&](const HookCall& /*call*/) { action(); };
  LayerRig rig = make_layer();
  const LayerBatch call{.input = tensors.to(device(), batch.input),
                        .output = tensors.dirty(DType::kF32, {16, 256}, device())};
  const std::function<void()> reentries[] = {[&] { rig.layer.adapters().load({}); },
                                             [&] { rig.layer.weights_changed(); }, [&] { rig.layer.forward(call); },
                                             [&] { rig.route(call); }};
  for (const auto& reentry : reentries) {
    action = reentry;
    EXPECT_TRUE(throws("the layer that is calling it", [&] { rig.layer.forward(call); }));
  }
  action = [&] { other.run({batch.input, in_turn({other.layer.adapters().load({})})}); };
  rig.layer.forward(call);
  EXPECT_EQ(other.layer.adapters().ids(), std::vector<int>{0});
}

MOIETY_ON_EVERY_BACKEND(HookTest);

// Borrows a built-in back end's arithmetic, and hides everything about adapters from it.
class Borrowing final : public Backend {
 public:
  std::string name() const override { return "borrowing"; }
  std::optional<std::string> why_not(const Problem& problem) const override {
    if (problem.routed.experts() == 3) return "it dislikes three experts";
    return std::nullopt;
  }
  std::unique_ptr<Runner> prepare(const Problem& problem) const override {
    EXPECT_TRUE(problem.routed.defined());
    EXPECT_EQ(problem.max_adapters, 0);
    const Backend& lender = problem.device.kind == DeviceKind::kCuda ? cuda_backend() : reference_backend();
    return std::make_unique<Borrowed>(lender.prepare(problem));
  }

 private:
  class Borrowed final : public Runner {
   public:
    explicit Borrowed(std::unique_ptr<Runner> inner) : inner_(std::move(inner)) {}
    std::size_t workspace_bytes(std::int64_t tokens) const override { return inner_->workspace_bytes(tokens); }
    void run(const Call& call) const override {
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(call.workspace.data) % 256, 0U);
      inner_->run({call.batch, call.hooks, call.workspace, call.stream, {.faults = call.fused.faults}});
    }

   private:
    std::unique_ptr<Runner> inner_;
  };
};

class Registered : public SceneTest {
 protected:
  Registered() { register_backend(std::make_shared<Borrowing>()); }

  LayerRig make_layer_on(const std::string& name) {
    options.backend = name;
    return LayerRig(Layer({{}, config}, tensors.to(device(), weights), options));
  }
};

TEST_P(Registered, GetsAdaptersThroughTheHooks) {
  config.top_k = 4;  // every expert, so that rounding cannot change the choice
  for (const std::int64_t latent : {0, 64}) {
    set_scene({.experts = 4, .shared_width = 40, .shared_gate = true, .latent = latent});
    LayerRig rig = make_layer_on("borrowing");
    EXPECT_EQ(rig.layer.backend(), "borrowing");
    LayerRig reference("reference", {{}, config}, weights);
    const Adapter adapter = make_layer_adapter();
    rig.layer.adapters().load(adapter);
    const LayerBatch adapted{batch.input, in_turn({reference.layer.adapters().load(adapter), -1})};
    EXPECT_LE(token_error(rig.run(adapted), reference.run(adapted)), kTolerance);
    EXPECT_LE(
        effect_error(rig.run(adapted), rig.run({batch.input}), reference.run(adapted), reference.run({batch.input})),
        kEffectTolerance);
  }
}

TEST_P(Registered, ComesAfterTheBuiltInOnes) {
  EXPECT_EQ(make_layer_on("auto").layer.backend(), is_gpu(backend()) ? "cuda" : "cpu");
}

TEST_P(Registered, ItsRefusalIsAnErrorWithTheReason) {
  set_scene({.experts = 3});
  EXPECT_TRUE(throws(
      "'borrowing' cannot run this layer: it dislikes three experts", [&] { make_layer_on("borrowing"); },
      ErrorCode::kUnsupported));
}

MOIETY_ON_FAST_BACKENDS(Registered);

TEST(Registry, ListsEachNameOnceAndKeepsTheBuiltInNames) {
  register_backend(std::make_shared<Borrowing>());
  register_backend(std::make_shared<Borrowing>());
  EXPECT_EQ(backend_names(), (std::vector<std::string>{"cuda", "cuda-sm80", "cpu", "reference", "borrowing"}));
  const std::shared_ptr<const Backend> builtin(std::shared_ptr<void>(), &reference_backend());
  EXPECT_TRUE(throws("the name 'reference' is reserved", [&] { register_backend(builtin); }));
  EXPECT_TRUE(throws("null", [] { register_backend(nullptr); }));
}

}  // namespace
}  // namespace moiety::test
