// A layer made through the C interface, and its arguments.
#pragma once

#include "c_api/convert.hpp"
#include "moiety/moiety.h"
#include "support/backends.hpp"

namespace moiety::test {

using c_api::to_c;
using Handle = std::unique_ptr<moiety_layer, void (*)(moiety_layer*)>;

#define ASSERT_OK(call) ASSERT_EQ(call, MOIETY_OK) << moiety_last_error()

inline constexpr const char* kModel = "tests/cases/qwen3_moe/model";
inline constexpr std::int64_t kTokens = 6;

template <class Struct>
Struct fresh(void (*init)(Struct*, std::size_t)) {
  Struct result;
  init(&result, sizeof(result));
  return result;
}

inline testing::AssertionResult fails(moiety_status status, const std::string& part,
                                      moiety_status expected = MOIETY_INVALID_ARGUMENT) {
  if (status == expected && std::string(moiety_last_error()).find(part) != std::string::npos)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ": " << moiety_last_error();
}

class CInterface : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (IsSkipped()) return;
    options.backend = backend().c_str();
    config.top_k = 2;
    host_weights = random_layer(tensors, {.hidden = 64, .width = 32, .biased = true, .shared_width = 48});
    weights = tensors.to(device(), host_weights);
    input = tensors.to(device(), tensors.random(DType::kF32, {kTokens, 64}));
    routing = tensors.to(device(), random_routing(tensors, kTokens, 2, 8));
    batch.input = to_c(input);
  }

  moiety_status make(decltype(moiety_layer_create) create, const LayerWeights& over) {
    const moiety_weights c_weights = to_c(over);
    moiety_layer* made = nullptr;
    const moiety_status status = create(&config, &c_weights, &options, &made);
    layer.reset(made);
    return status;
  }

  moiety_status make_experts() {
    batch.expert_ids = to_c(routing.ids);
    batch.expert_weights = to_c(routing.weights);
    return make(moiety_experts_create, {.routed = weights.routed, .shared = weights.shared});
  }

  moiety_status forward() {
    output = tensors.dirty(DType::kF32, {batch.input.shape[0], 64}, device());
    batch.output = to_c(output);
    std::size_t bytes = 0;
    EXPECT_EQ(moiety_workspace_bytes(layer.get(), batch.input.shape[0], &bytes), MOIETY_OK);
    return moiety_forward(layer.get(), &batch, tensors.workspace(bytes, device()).data, bytes, nullptr);
  }

  TensorView ids(const std::vector<std::int64_t>& values) {
    return tensors.to(device(), tensors.ids({std::ssize(values)}, values));
  }

  static std::vector<moiety_lora> loras_of(const Adapter& adapter) {
    std::vector<moiety_lora> loras;
    for (int target = 0; target < kTargets; ++target) {
      const auto& [a, b, scale] = adapter.targets[target];
      if (a.defined()) loras.push_back({target, scale, to_c(a), to_c(b)});
    }
    return loras;
  }

  moiety_options options = fresh(moiety_options_init);
  moiety_config config = fresh(moiety_config_init);
  moiety_batch batch = fresh(moiety_batch_init);
  LayerWeights host_weights;
  LayerWeights weights;
  TensorView input;
  TensorView output;
  Routing routing;
  Handle layer{nullptr, moiety_layer_destroy};
};

}  // namespace moiety::test
