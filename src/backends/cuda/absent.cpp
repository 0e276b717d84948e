// Stands in for the CUDA back end in a build without nvcc.
#include "backends/backends.hpp"
#include "core/agreement.hpp"
#include "core/exchange.hpp"
#include "core/fork.hpp"
#include "core/linear_runner.hpp"
#include "core/refresh.hpp"
#include "core/runtime.hpp"
#include "core/score_gradient.hpp"
#include "moiety/error.hpp"

namespace moiety {
namespace {

constexpr const char* kReason = "this build of moiety has no CUDA support: build it with nvcc on the PATH";

[[noreturn]] void refuse() { throw Error(ErrorCode::kUnsupported, kReason); }

class AbsentBackend final : public BuiltinBackend {
 public:
  explicit AbsentBackend(const char* name) : name_(name) {}

  std::string name() const override { return name_; }
  std::optional<std::string> why_not(const Problem& /*problem*/) const override { return kReason; }
  std::unique_ptr<Runner> prepare(const Problem& /*problem*/) const override { refuse(); }
  std::unique_ptr<Router> prepare_router(const RouterProblem& /*problem*/) const override { refuse(); }
  void add_lora(const LoraUpdate& /*update*/) const override { refuse(); }
  std::unique_ptr<Differentiable> prepare_dense_backward(const DenseProblem& /*problem*/) const override { refuse(); }

 private:
  const char* name_;
};

}  // namespace

const BuiltinBackend& cuda_backend() {
  return process_wide([] { return AbsentBackend("cuda"); });
}

const BuiltinBackend& portable_cuda_backend() {
  return process_wide([] { return AbsentBackend("cuda-sm80"); });
}

std::vector<std::string> cuda_tile_names(const std::string& /*backend*/, const Problem& /*problem*/) { return {}; }

std::vector<std::string> cuda_path_names() { return {}; }
std::int64_t cuda_forced_path_calls() { return 0; }

const Runtime& cuda_runtime(int /*index*/) { refuse(); }

void launch_cuda_graph(void* /*executable*/, Stream /*stream*/) { refuse(); }

void refresh_on_gpu(const Refresh& /*refresh*/, Device /*device*/, Stream /*stream*/) { refuse(); }

void run_on_gpu(const ScoreGradient& /*work*/, Device /*device*/, Stream /*stream*/) { refuse(); }

std::unique_ptr<LinearRunner> make_cuda_updater(const LinearProblem& /*problem*/) { refuse(); }

std::unique_ptr<LinearRunner> make_cuda_product(const LinearProblem& /*problem*/,
                                                std::span<const Projection> /*weights*/) {
  refuse();
}

const ExchangeKernels& cuda_exchange_kernels() { refuse(); }

const AgreementKernels& cuda_agreement_kernels() { refuse(); }

NcclId make_nccl_id() { refuse(); }

std::shared_ptr<Communicator> connect_nccl(const NcclId& /*id*/, int /*rank*/, int /*size*/, Device /*device*/,
                                           std::chrono::duration<double> /*timeout*/) {
  refuse();
}

std::optional<int> first_usable_gpu() { return std::nullopt; }

}  // namespace moiety
