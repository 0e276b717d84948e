#include "layer/checks/linear_checks.hpp"

#include <algorithm>

#include "core/field_checks.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "layer/checks/backward_checks.hpp"
#include "layer/checks/call_checks.hpp"
#include "layer/checks/weight_checks.hpp"

namespace moiety {

std::vector<std::string> names_of_outputs(std::size_t outputs, std::vector<std::string> given) {
  check_range("the number of outputs", static_cast<std::int64_t>(outputs), 1, kMaxOutputs);
  if (given.empty()) {
    for (std::size_t i = 0; i < outputs; ++i) given.push_back(text("outputs[{}]", i));
  }
  if (given.size() != outputs) {
    fail(ErrorCode::kInvalidArgument, "names: there are {}, for {} outputs", given.size(), outputs);
  }
  for (const std::string& name : given) {
    if (name.empty() || std::ranges::count(given, name) > 1) {
      fail(ErrorCode::kInvalidArgument, "names: '{}' is empty or given twice", name);
    }
  }
  return given;
}

void check_linear_options(const Options& options) {
  check_fields(options);
  const auto refuse = [](bool given, const char* name) {
    if (given) fail(ErrorCode::kUnsupported, "{}: it is for experts, and a Linear does not take it", name);
  };
  refuse(static_cast<bool>(options.hooks.after_gate_up), "after_gate_up");
  refuse(static_cast<bool>(options.hooks.after_down), "after_down");
  refuse(options.adapters_as_hooks, "adapters_as_hooks");
  refuse(options.fp8_activations, "fp8_activations");
  refuse(options.adapter_group != nullptr, "adapter_group");
}

void check_linear_shape(const LinearShape& shape, std::span<const std::string> names) {
  check_range("the number of inputs", shape.in, 1, kMaxMatrixSize);
  for (std::size_t i = 0; i < names.size(); ++i) check_range({names[i], "size"}, shape.outs[i], 1, kMaxMatrixSize);
  if (!is_float(shape.dtype)) {
    fail(ErrorCode::kInvalidArgument, "dtype: expected f32, f16 or bf16, got {}", name_of(shape.dtype));
  }
}

LinearShape check_linear_weights(std::span<const Projection> weights, std::span<const std::string> names) {
  for (std::size_t i = 0; i < weights.size(); ++i) check_outline(names[i], "", weights[i], 1, kAnySize);
  LinearShape shape{.in = weights[0].in(), .dtype = weights[0].dtype(), .device = weights[0].weight.device};
  for (const Projection& projection : weights) shape.outs.push_back(projection.out());
  check_linear_shape(shape, names);
  for (std::size_t i = 0; i < weights.size(); ++i) {
    if (weights[i].dtype() != shape.dtype) {
      fail(ErrorCode::kInvalidArgument, "{}.weight: its dtype is {}, but that of {} is {}", names[i],
           name_of(weights[i].dtype()), names[0], name_of(shape.dtype));
    }
    check_projection(names[i], "", weights[i], weights[0], 1, shape.outs[i], shape.in);
  }
  return shape;
}

void check_linear_batch(const LinearBatch& batch, const LinearShape& shape, std::span<const std::string> names) {
  const ExpertsConfig no_experts;
  const CallChecks checks(batch.input, shape.device, shape.in, no_experts);
  checks.adapters(batch.adapters);
  for (std::size_t i = 0; i < names.size(); ++i) {
    const TensorView& output = batch.outputs[i];
    check_writable(names[i].c_str(), output, Holds::kFloats, shape.device, {checks.tokens(), shape.outs[i]});
    if (may_overlap(output, batch.input)) fail(ErrorCode::kInvalidArgument, "{}: it overlaps input", names[i]);
    for (std::size_t earlier = 0; earlier < i; ++earlier) {
      if (!may_overlap(output, batch.outputs[earlier])) continue;
      fail(ErrorCode::kInvalidArgument, "{}: it overlaps {}", names[i], names[earlier]);
    }
  }
  if (std::ranges::any_of(std::span(batch.outputs).subspan(names.size()), &TensorView::defined)) {
    fail(ErrorCode::kInvalidArgument, "outputs: there are more than the {} of this Linear", names.size());
  }
}

void check_linear_gradients(const LinearBatch& batch, const LinearGradients& gradients, const LinearShape& shape,
                            std::span<const std::string> names) {
  const ExpertsConfig no_experts;
  const CallChecks checks(batch.input, shape.device, shape.in, no_experts);
  checks.adapters(batch.adapters);
  for (std::size_t i = 0; i < names.size(); ++i) {
    const TensorView& given = gradients.outputs[i];
    check_optional({names[i], "gradient"}, given, Holds::kFloats, shape.device, {checks.tokens(), shape.outs[i]});
    check_result("input_gradient", gradients.input, shape.device, {checks.tokens(), shape.in}, {&batch.input, &given});
  }
  if (std::ranges::any_of(std::span(gradients.outputs).subspan(names.size()), &TensorView::defined)) {
    fail(ErrorCode::kInvalidArgument, "gradients: there are more than the {} outputs of this Linear", names.size());
  }
}

}  // namespace moiety
