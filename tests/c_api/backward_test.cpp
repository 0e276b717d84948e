// The backward pass through the C interface must give what the C++ one gives, bit for bit.
#include <cmath>

#include "c_api/fixture.hpp"

namespace moiety::test {
namespace {

// Tensors that C++ writes, and their twins for C.
class CBackward : public CInterface {
 protected:
  TensorView result(moiety_tensor& twin, const Shape& shape) {
    const auto& [of_cpp, of_c] =
        twins_.emplace_back(tensors.dirty(DType::kF32, shape, device()), tensors.dirty(DType::kF32, shape, device()));
    twin = to_c(of_c);
    return of_cpp;
  }
  TensorView given(moiety_tensor& twin, const Shape& shape) {
    const TensorView values = tensors.to(device(), tensors.random(DType::kF32, shape));
    twin = to_c(values);
    return values;
  }

  // Loads it on both sides, and asks for its gradients.
  void train(AdapterPool& pool, const Adapter& adapter) {
    pool.replace(3, adapter);
    loras_ = loras_of(adapter);
    ASSERT_OK(moiety_adapter_copy(layer.get(), 3, loras_.data(), loras_.size(), nullptr, nullptr));
    for (moiety_lora& lora : loras_) {
      const Lora& factors = adapter.targets[lora.target];
      wanted.factors.targets[lora.target] = {result(lora.a, shape_of(factors.a)), result(lora.b, shape_of(factors.b))};
    }
    c_wanted = {3, 0, loras_.data(), loras_.size()};
    gradients.adapters = &c_wanted;
    gradients.adapter_count = 1;
    choice = {ids({3, -1, 3, 3, -1, 3})};
    batch.adapter_ids = to_c(choice.ids);
  }

  Workspace room(decltype(moiety_saved_bytes) measure) {
    std::size_t bytes = 0;
    EXPECT_EQ(measure(layer.get(), kTokens, &bytes), MOIETY_OK) << moiety_last_error();
    return tensors.workspace(bytes, device());
  }
  moiety_status forward_for_backward() {
    const Workspace memory = room(moiety_saved_bytes);
    const Workspace scratch = room(moiety_workspace_bytes);
    return moiety_forward_for_backward(layer.get(), &batch, memory.data, memory.bytes, scratch.data, scratch.bytes,
                                       nullptr, &saved);
  }
  moiety_status backward() {
    const Workspace scratch = room(moiety_backward_workspace_bytes);
    return moiety_backward(layer.get(), &saved, &batch, &gradients, scratch.data, scratch.bytes, nullptr);
  }

  void expect_twins_alike() const {
    for (const auto& [of_cpp, of_c] : twins_) {
      EXPECT_TRUE(same_bits(of_c, of_cpp));
      EXPECT_FALSE(std::isnan(values_of(of_c)[0]));
    }
  }

  AdapterChoice choice;
  AdapterGradients wanted{3};
  moiety_adapter_gradients c_wanted{};
  moiety_gradients gradients = fresh(moiety_gradients_init);
  moiety_saved saved{};

 private:
  std::vector<std::pair<TensorView, TensorView>> twins_;
  std::vector<moiety_lora> loras_;
};
MOIETY_ON_FAST_BACKENDS(CBackward);

TEST_P(CBackward, OfTheExpertsAlone) {
  ASSERT_OK(make_experts());
  Experts experts({.top_k = 2}, weights.routed, weights.shared, {.backend = backend()});
  train(experts.adapters(), random_adapter(tensors, host_weights, 4, {Target::kUp, Target::kSharedDown}));
  const Batch call{.input = input,
                   .routing = routing,
                   .adapters = choice,
                   .output = result(batch.output, {kTokens, 64}),
                   .shared_weights = given(batch.shared_weights, {kTokens})};
  experts.backward(experts.forward_for_backward(call, room(moiety_saved_bytes), room(moiety_workspace_bytes)), call,
                   {.output = given(gradients.output, {kTokens, 64}),
                    .input = result(gradients.input, {kTokens, 64}),
                    .routing_weights = result(gradients.expert_weights, {kTokens, 2}),
                    .shared_weights = result(gradients.shared_weights, {kTokens}),
                    .adapters = {&wanted, 1}},
                   room(moiety_backward_workspace_bytes));
  ASSERT_OK(forward_for_backward());
  ASSERT_OK(backward());
  expect_twins_alike();

  EXPECT_TRUE(fails(moiety_logits(layer.get(), &saved, &batch.output, nullptr), "no router"));
  EXPECT_TRUE(fails(moiety_linear_save(layer.get(), &saved), "not a Linear"));
  EXPECT_TRUE(fails(backward(), "no forward of this layer"));
  ASSERT_OK(forward_for_backward());
  ASSERT_OK(moiety_adapter_unload(layer.get(), 3, nullptr));
  EXPECT_TRUE(fails(backward(), "since the forward"));
  c_wanted.reserved = 1;
  EXPECT_TRUE(fails(backward(), "gradients.adapters: it sets a field", MOIETY_UNSUPPORTED));
  gradients.adapters = nullptr;
  EXPECT_TRUE(fails(backward(), "gradients.adapters: it is null"));
  gradients.adapter_count = 0;
  gradients.logits = gradients.output;
  EXPECT_TRUE(fails(backward(), "no router"));
}

TEST_P(CBackward, OfAWholeLayer) {
  ASSERT_OK(make(moiety_layer_create, weights));
  Layer whole({.experts = {.top_k = 2}}, weights, {{.backend = backend()}});
  train(whole.adapters(), random_adapter(tensors, host_weights, 4));
  const LayerBatch call{.input = input,
                        .adapters = choice,
                        .output = result(batch.output, {kTokens, 64}),
                        .router_logits = given(batch.router_logits, {kTokens, 8})};
  const Saved kept = whole.forward_for_backward(call, room(moiety_saved_bytes), room(moiety_workspace_bytes));
  moiety_tensor logits;
  whole.logits(kept, result(logits, {kTokens, 8}));
  whole.backward(kept, call,
                 {.output = given(gradients.output, {kTokens, 64}),
                  .logits = given(gradients.logits, {kTokens, 8}),
                  .input = result(gradients.input, {kTokens, 64}),
                  .router_logits = result(gradients.router_logits, {kTokens, 8}),
                  .adapters = {&wanted, 1}},
                 room(moiety_backward_workspace_bytes));
  ASSERT_OK(forward_for_backward());
  ASSERT_OK(moiety_logits(layer.get(), &saved, &logits, nullptr));
  ASSERT_OK(backward());
  expect_twins_alike();

  gradients.expert_weights = to_c(routing.weights);
  EXPECT_TRUE(fails(backward(), "has no replay"));
  gradients.shared_weights = gradients.input;
  EXPECT_TRUE(fails(backward(), "for the experts alone"));
  EXPECT_TRUE(fails(moiety_backward(layer.get(), &saved, &batch, nullptr, nullptr, 0, nullptr), "it is null"));
}

TEST_P(CBackward, OfALinear) {
  const moiety_expert_weights shared = to_c(weights).shared;
  const std::array projections{shared.gate, shared.up};
  moiety_layer* made = nullptr;
  ASSERT_OK(moiety_linear_create(projections.data(), 2, &options, &made));
  layer.reset(made);
  Linear linear({weights.shared.gate, weights.shared.up}, {.backend = backend()});
  train(linear.adapters(),
        {{Lora(), {tensors.random(DType::kF32, {1, 4, 64}), tensors.random(DType::kF32, {1, 48, 4}), 0.5F}}});
  std::array<moiety_tensor, 2> outputs{};
  const LinearGradients of_cpp{.outputs = {given(outputs[0], {kTokens, 48}), given(outputs[1], {kTokens, 48})},
                               .input = result(gradients.input, {kTokens, 64}),
                               .adapters = {&wanted, 1}};
  const Workspace scratch = room(moiety_backward_workspace_bytes);
  const auto run = [&](decltype(moiety_linear_backward) function) {
    return function(made, &saved, &batch, outputs.data(), 2, &gradients, scratch.data, scratch.bytes, nullptr);
  };
  EXPECT_EQ(room(moiety_saved_bytes).bytes, 0U);
  ASSERT_OK(moiety_linear_save(made, &saved));
  linear.backward(linear.save(), {input, choice}, of_cpp, scratch);
  ASSERT_OK(run(moiety_linear_backward));
  expect_twins_alike();
  linear.backward_of_update(linear.save(), {input, choice}, of_cpp, scratch);
  ASSERT_OK(run(moiety_linear_backward_of_update));
  expect_twins_alike();

  EXPECT_TRUE(fails(backward(), "takes moiety_linear_backward"));
  gradients.output = outputs[0];
  EXPECT_TRUE(fails(run(moiety_linear_backward), "a Linear takes only"));
  EXPECT_TRUE(fails(forward_for_backward(), "takes moiety_linear_save"));
}

}  // namespace
}  // namespace moiety::test
