// Two hooks on the experts alone: one reads the pre-activations, and one changes an expert's output.
#include <array>
#include <cstdio>
#include <moiety/moiety.hpp>

using moiety::DType;
using moiety::TensorView;

int main() {
  // One expert without a gate, which squares its input's positive entries.
  const std::array<float, 4> identity{1, 0, 0, 1};
  const auto weight = TensorView::contiguous(identity.data(), DType::kF32, {}, {1, 2, 2});
  const moiety::ExpertsConfig config{.top_k = 1, .activation = {.kind = moiety::ActivationKind::kRelu2}};

  moiety::Options options;
  options.hooks.after_gate_up = [](const moiety::HookCall& call) {
    std::printf("before the activation %g, ", *static_cast<const float*>(call.values.data));
  };
  options.hooks.after_down = [](const moiety::HookCall& call) {
    *static_cast<float*>(call.values.select(2, 1).data) += 100;  // token 0, its first expert, entry 1
  };
  const moiety::Experts experts(config, {.up = {weight}, .down = {weight}}, {}, options);

  std::array<float, 2> values{3, -1};
  const std::int32_t expert = 0;
  const float routing_weight = 0.5F;
  const auto row = TensorView::contiguous(values.data(), DType::kF32, {}, {1, 2});
  const moiety::Routing routing{TensorView::contiguous(&expert, DType::kI32, {}, {1, 1}),
                                TensorView::contiguous(&routing_weight, DType::kF32, {}, {1, 1})};
  const moiety::Tensor workspace(DType::kU8, {}, {static_cast<std::int64_t>(experts.workspace_bytes(1))});
  experts.forward({.input = row, .routing = routing, .output = row}, {workspace.view().data, workspace.bytes()});
  std::printf("output %g %g\n", values[0], values[1]);
}
