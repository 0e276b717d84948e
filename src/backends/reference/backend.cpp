#include "backends/backends.hpp"
#include "backends/reference/linear.hpp"
#include "backends/reference/reference.hpp"
#include "core/fork.hpp"
#include "core/text.hpp"

namespace moiety {
namespace reference {
namespace {

class ReferenceBackend final : public BuiltinBackend {
 public:
  std::string name() const override { return "reference"; }

  std::optional<std::string> why_not(const Problem& problem) const override {
    if (problem.fp8_activations) return "it is weight-only, and has no fp8_activations";
    if (problem.device.kind == DeviceKind::kCpu) return std::nullopt;
    return text("it runs on the CPU, and the weights are on {}", problem.device.name());
  }
  bool reads_quantized_weights() const override { return true; }

  std::unique_ptr<Runner> prepare(const Problem& problem) const override { return make_runner(problem); }
  std::unique_ptr<Router> prepare_router(const RouterProblem& problem) const override { return make_router(problem); }
  std::unique_ptr<Differentiable> prepare_dense_backward(const DenseProblem& problem) const override {
    return make_backward(problem);
  }

  void add_lora(const LoraUpdate& update) const override {
    const TensorView& values = update.values;
    for_each_index(values.shape[0] * values.shape[1], update.threads, [&](std::int64_t pair) {
      const std::int64_t token = pair / values.shape[1];
      const int choice = static_cast<int>(pair % values.shape[1]);
      const int expert = update.experts.ids ? update.experts.expert_of(token, choice) : 0;
      if (expert < 0) return;
      const LoraTerm term(update.factors, update.factor_dtype, update.slots, token, expert,
                          row_of(update.input, token, choice), update.input.shape[2]);
      const double weight = update.input_weights ? update.input_weights.value(token, choice) : 1;
      float* row = static_cast<float*>(values.data) + token * values.strides[0] + choice * values.strides[1];
      for (std::int64_t i = 0; i < values.shape[2]; ++i) row[i * values.strides[2]] += weight * term[i];
    });
  }
};

}  // namespace
}  // namespace reference

const BuiltinBackend& reference_backend() {
  return process_wide([] { return reference::ReferenceBackend(); });
}

}  // namespace moiety
