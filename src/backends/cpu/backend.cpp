#include "backends/backends.hpp"
#include "backends/cpu/backward/backward.hpp"
#include "backends/cpu/isa.hpp"
#include "backends/cpu/lora.hpp"
#include "backends/cpu/router.hpp"
#include "backends/cpu/runner.hpp"
#include "core/fork.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

class CpuBackend final : public BuiltinBackend {
 public:
  std::string name() const override { return "cpu"; }

  std::optional<std::string> why_not(const Problem& problem) const override {
    if (problem.fp8_activations) return "it is weight-only, and has no fp8_activations";
    if (problem.device.kind == DeviceKind::kCpu) return std::nullopt;
    return text("it runs on the CPU, but the weights are on {}", problem.device.name());
  }
  bool reads_quantized_weights() const override { return true; }

  std::unique_ptr<Runner> prepare(const Problem& problem) const override {
    return cpu::make_runner(problem, cpu::chosen_isa());
  }

  std::unique_ptr<Router> prepare_router(const RouterProblem& problem) const override {
    return cpu::make_router(problem, *cpu::chosen_isa().kernels);
  }

  std::unique_ptr<Differentiable> prepare_dense_backward(const DenseProblem& problem) const override {
    return cpu::make_backward(problem, cpu::chosen_isa());
  }

  // An update carries nothing of its layer, so here the choice is made at each call.
  void add_lora(const LoraUpdate& update) const override { cpu::add_lora(*cpu::chosen_isa().kernels, update); }
};

}  // namespace

const BuiltinBackend& cpu_backend() {
  return process_wide([] { return CpuBackend(); });
}

}  // namespace moiety
