// Runs the C++ passages of the docs. tests/python/test_docs.py checks that each of their lines stands here.
#include "support/case.hpp"
#include "support/compare.hpp"
#include "support/problems.hpp"

namespace moiety::test {
namespace {

class DocsTest : public testing::Test {
 protected:
  Tensors tensors;
  const Case given{"qwen3_moe"};
  const std::filesystem::path folder = given.folder / "model";
  const Stream stream{};
};

TEST_F(DocsTest, ALayerAndItsExpertsAgree) {
  const std::filesystem::path adapter_folder = given.folder / "adapters/fused_r4";
  const Device device = Layer::load(folder, 1).device();
  const TensorView x = tensors.clone(given.input.view().slice(0, 0, 2), DType::kF32, device);
  const TensorView y = tensors.dirty(DType::kF32, shape_of(x), device);
  const TensorView adapter_ids = tensors.to(device, tensors.ids({2}, {0, -1}));

  moiety::Layer layer = moiety::Layer::load(folder, 1);
  int id = layer.load_adapter(adapter_folder).id;
  layer.forward({.input = x, .adapters = {.ids = adapter_ids}, .output = y});

  EXPECT_EQ(id, 0);
  const TensorView of_layer = tensors.clone(y, DType::kF32);
  const int top_k = layer.config().experts.top_k;
  const TensorView ids = tensors.dirty(DType::kI32, {2, top_k}, device);
  const TensorView weights = tensors.dirty(DType::kF32, {2, top_k}, device);
  const Workspace workspace = tensors.workspace(layer.workspace_bytes(2), device);
  layer.route({.input = x, .record = {ids, weights}}, workspace, stream);
  const ExpertWeights& routed = layer.weights().routed;
  const auto [w1, w3, w2] = std::array{routed.gate.weight, routed.up.weight, routed.down.weight};

  moiety::Experts experts({.top_k = top_k}, {.gate = {w1}, .up = {w3}, .down = {w2}});
  experts.forward({.input = x, .routing = {ids, weights}, .output = y}, workspace, stream);

  EXPECT_TRUE(same_bits(y.slice(0, 1, 1), of_layer.slice(0, 1, 1)));
  EXPECT_GT(token_error(y.slice(0, 0, 1), of_layer.slice(0, 0, 1)), kTolerance) << "only the layer has the adapter";
}

TEST_F(DocsTest, AnAdapterFromTensorsEqualsItsAttachedTwin) {
  constexpr int S = 2, E = 8, R = 8, H = 256, I = 128;
  const LayerWeights weights = random_layer(tensors, {.experts = E, .hidden = H, .width = I});
  const auto factors = [&](std::int64_t rows, std::int64_t columns) {
    return tensors.random(DType::kBF16, {S, E, rows, columns}, 0.2F);
  };
  const auto [gate_up_a, gate_up_b] = std::array{factors(R + R, H), factors(I + I, R)};
  const auto [down_a, down_b] = std::array{factors(R, I), factors(H, R)};
  fill(gate_up_b.select(0, 1), 0);
  Experts experts({.top_k = 2}, weights.routed);
  Layer layer({.experts = {.top_k = 2}}, weights);

  for (int slot = 0; slot < S; ++slot) {
    const auto a = gate_up_a.select(0, slot);  // [E, 2R, H]
    const auto b = gate_up_b.select(0, slot);  // [E, 2I, R]
    moiety::Adapter adapter;
    adapter[moiety::Target::kGate] = {a.slice(1, 0, R), b.slice(1, 0, I)};
    adapter[moiety::Target::kUp] = {a.slice(1, R, R), b.slice(1, I, I)};
    adapter[moiety::Target::kDown] = {down_a.select(0, slot), down_b.select(0, slot)};
    experts.adapters().attach(slot, adapter);
  }

  const auto [a, b] = std::array{down_a.select(0, 1), down_b.select(0, 1)};
  const auto [alpha, rank] = std::array<float, 2>{R, R};
  moiety::Adapter adapter;
  adapter[moiety::Target::kDown] = {.a = a, .b = b, .scale = alpha / rank};
  int id = layer.adapters().load(adapter, stream);

  const TensorView x = tensors.random(DType::kBF16, {1, H});
  const Routing routing = random_routing(tensors, 1, 2, E);
  const TensorView expected = tensors.dirty(DType::kF32, {1, H});
  layer.forward({.input = x, .adapters = {.ids = tensors.ids({1}, {id})}, .output = expected, .record = routing});
  const auto error_of = [&](int slot) {
    const TensorView y = tensors.dirty(DType::kF32, {1, H});
    experts.forward({.input = x, .routing = routing, .adapters = {.ids = tensors.ids({1}, {slot})}, .output = y},
                    tensors.workspace(experts.workspace_bytes(1)));
    return token_error(y, expected);
  };
  EXPECT_EQ(error_of(1), 0);
  EXPECT_GT(error_of(-1), kTolerance);
}

TEST_F(DocsTest, AHookSteersALoadedLayer) {
  static constexpr auto steer = [](const TensorView& values, const TensorView& /*ids*/, Stream /*stream*/) {
    fill(values, 0);
  };

  moiety::LoadOptions options;
  options.hooks.after_down = [](const moiety::HookCall& call) {
    if (!call.shared) steer(call.values, call.batch.routing.ids, call.stream);
  };
  auto layer = moiety::Layer::load(folder, 1, options);

  LayerRig rig(std::move(layer));
  const TensorView y = rig.run({.input = given.input});
  EXPECT_EQ(token_error(y, tensors.filled(DType::kF32, shape_of(y), 0)), 0);
}

}  // namespace
}  // namespace moiety::test
