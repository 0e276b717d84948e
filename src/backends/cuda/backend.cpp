#include "backends/backends.hpp"
#include "backends/cuda/backward/dense.hpp"
#include "backends/cuda/elementwise/expand_ids.hpp"
#include "backends/cuda/experts/grouped/tile_choice.hpp"
#include "backends/cuda/lora/lora.hpp"
#include "backends/cuda/plan/plan.hpp"
#include "backends/cuda/route/router.hpp"
#include "backends/cuda/runner.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/weights/device_weights.hpp"
#include "core/fork.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

class CudaBackend final : public BuiltinBackend {
 public:
  explicit CudaBackend(bool always_portable) : always_portable_(always_portable) {}

  std::string name() const override { return always_portable_ ? "cuda-sm80" : "cuda"; }

  std::optional<std::string> why_not(const Problem& problem) const override {
    if (problem.device.kind != DeviceKind::kCuda) return text("it runs on a GPU, not on {}", problem.device.name());
    if (auto reason = cuda::why_unusable(cuda::device_info(problem.device.index))) return reason;
    if (problem.fp8_activations && engine_for(problem) == cuda::Engine::kPortable) {
      return "fp8_activations need the Hopper kernel: the portable one is weight-only";
    }
    const int experts = problem.routed.defined() ? static_cast<int>(problem.routed.experts()) : 1;
    const int most_slots = cuda::most_slots_of_plan(experts, cuda::gpu_of(problem, engine_for(problem)).shared_bytes);
    if (problem.max_adapters > most_slots) {
      return text("with {} experts, this GPU's shared memory allows a max_adapters of {}, not {}", experts, most_slots,
                  problem.max_adapters);
    }
    if (cuda::weights_dtype(problem) == DType::kF32) {
      return "it takes bf16 or f16 weights, not f32: load them with one of those as dtype, or run on the CPU";
    }
    for (const ExpertWeights* weights : {&problem.routed, &problem.shared}) {
      if (auto reason = cuda::PackedWeights::why_not(weights->gate, weights->up, problem.fp8_activations))
        return reason;
      if (auto reason = cuda::PackedWeights::why_not({}, weights->down, problem.fp8_activations)) return reason;
    }
    return std::nullopt;
  }
  bool reads_quantized_weights() const override { return true; }

  std::unique_ptr<Runner> prepare(const Problem& problem) const override {
    return cuda::make_runner(problem, engine_for(problem));
  }
  std::unique_ptr<Router> prepare_router(const RouterProblem& problem) const override {
    return cuda::make_router(problem);
  }
  std::unique_ptr<Differentiable> prepare_dense_backward(const DenseProblem& problem) const override {
    return cuda::make_dense_backward(problem, engine_for({.device = problem.device}));
  }
  void add_lora(const LoraUpdate& update) const override { cuda::add_lora(update); }
  void expand_ids(const ExpandedIds& expanded, Device device, FaultFlags* faults, Stream stream) const override {
    const cuda::DeviceGuard guard(device.index);
    cuda::launch_expand_ids(expanded, faults, stream);
  }

  cuda::Engine engine_for(const Problem& problem) const {
    const bool hopper = !always_portable_ && cuda::device_info(problem.device.index).major == 9;
    return hopper ? cuda::Engine::kHopper : cuda::Engine::kPortable;
  }

 private:
  bool always_portable_;
};

}  // namespace

const BuiltinBackend& cuda_backend() {
  return process_wide([] { return CudaBackend(false); });
}

std::vector<std::string> cuda_tile_names(const std::string& backend, const Problem& problem) {
  if (problem.device.kind != DeviceKind::kCuda) return {};
  const cuda::Gpu gpu =
      cuda::gpu_of(problem, CudaBackend(backend == portable_cuda_backend().name()).engine_for(problem));
  std::vector<std::string> names;
  for (const cuda::TileShape& shape : cuda::kTileShapes) {
    if (cuda::can_run(shape, problem, gpu)) names.emplace_back(shape.name);
  }
  return names;
}

std::vector<std::string> cuda_path_names() { return cuda::path_names(); }
std::int64_t cuda_forced_path_calls() { return cuda::forced_path_calls(); }

const BuiltinBackend& portable_cuda_backend() {
  return process_wide([] { return CudaBackend(true); });
}

}  // namespace moiety
