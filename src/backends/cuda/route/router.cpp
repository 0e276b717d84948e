#include "backends/cuda/route/router.hpp"

#include "backends/cuda/route/launches.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "core/arena.hpp"

namespace moiety::cuda {
namespace {

class CudaRouter final : public Router {
 public:
  explicit CudaRouter(const RouterProblem& problem)
      : problem_(problem),
        experts_(static_cast<int>(problem.weights.weight.shape[0])),
        sms_(device_info(problem.device.index).sms) {
    const DeviceGuard guard(problem.device.index);
    prepare_logits(problem.weights.weight.dtype);
  }

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    lay_out(arena, tokens);
    return arena.used();
  }

  void route(const RouterCall& call) const override {
    const std::int64_t tokens = (call.logits.defined() ? call.logits : call.input).shape[0];
    if (tokens == 0) return;
    const bool selects = call.routing.ids.defined();
    Arena arena(call.workspace.data);
    RouterScratch scratch = selects && !call.logits.defined() ? lay_out(arena, tokens) : RouterScratch{};
    if (call.router_factors == nullptr || !call.slots.any()) scratch.adapted = nullptr;

    const DeviceGuard guard(problem_.device.index);
    launch_logits(logits_params(call, scratch), sms_, call.stream);
    if (selects) launch_select(select_params(call, scratch, tokens), call.stream);
  }

 private:
  RouterScratch lay_out(Arena& arena, std::int64_t tokens) const {
    RouterScratch scratch{.raw_logits = arena.take<float>(tokens * experts_)};
    if (problem_.max_adapters > 0) {
      scratch.adapter_terms = arena.take<float>(tokens * experts_);
      scratch.adapted = arena.take<std::int32_t>(tokens);
    }
    return scratch;
  }

  LogitsParams logits_params(const RouterCall& call, const RouterScratch& scratch) const {
    return {.input = Strided(call.input),
            .weight = Strided(problem_.weights.weight),
            .shared_gate = Strided(problem_.weights.shared_gate),
            .experts = experts_,
            .hidden = static_cast<int>(problem_.weights.weight.shape[1]),
            .scratch = scratch,
            .shared_weights = Strided(call.shared_weights),
            .slots = call.slots,
            .router_factors = scratch.adapted != nullptr ? call.router_factors : nullptr,
            .shared_gate_factors = call.shared_weights.defined() ? call.shared_gate_factors : nullptr,
            .factor_dtype = problem_.adapter_dtype,
            .faults = call.faults};
  }

  SelectParams select_params(const RouterCall& call, const RouterScratch& scratch, std::int64_t tokens) const {
    const TensorView logits = call.logits.defined() ? call.logits
                                                    : TensorView::contiguous(scratch.raw_logits, DType::kF32,
                                                                             problem_.device, {tokens, experts_});
    return {.logits = Strided(logits),
            .adapter_terms = scratch.adapter_terms,
            .adapted = scratch.adapted,
            .bias = Strided(problem_.weights.bias),
            .selection_bias = Strided(problem_.weights.selection_bias),
            .expert_scale = Strided(problem_.weights.expert_scale),
            .config = problem_.config,
            .experts = experts_,
            .top_k = problem_.top_k,
            .ids = Strided(call.routing.ids),
            .weights = Strided(call.routing.weights),
            .kept_logits = static_cast<float*>(call.kept_logits.data),
            .warms_icache = !call.logits.defined() && tokens <= sms_};
  }

  RouterProblem problem_;
  int experts_;
  int sms_;
};

}  // namespace

std::unique_ptr<Router> make_router(const RouterProblem& problem) { return std::make_unique<CudaRouter>(problem); }

}  // namespace moiety::cuda
