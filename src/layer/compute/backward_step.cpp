#include "layer/compute/backward_step.hpp"

#include "core/short_list.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

// Those for the matrices that have a table.
ExpertGradients pick(const Adapter& wanted, const ExpertFactors& tables, ExpertTargets targets) {
  const auto of = [&](const Factors* table, Target target) { return table != nullptr ? wanted[target] : Lora(); };
  return {of(tables.gate, targets.gate), of(tables.up, targets.up), of(tables.down, targets.down)};
}

bool wants_any(const ExpertGradients& wanted) {
  return wanted.gate.defined() || wanted.up.defined() || wanted.down.defined();
}

}  // namespace

Preactivations Preactivations::take(Arena& arena, const ExpertWeights& routed, const ExpertWeights& shared,
                                    Device device, std::int64_t tokens, int top_k) {
  Preactivations kept;
  if (routed.defined()) kept.routed = take_preactivations(arena, routed, device, tokens, top_k);
  if (shared.defined()) kept.shared = take_preactivations(arena, shared, device, tokens, 1);
  return kept;
}

void run_backward(const Differentiable& pass, const LayerState& state, const AdapterTables& tables,
                  const BackwardStep& step, const BackwardContext& context) {
  constexpr std::size_t kUsualAdapters = 16;
  ShortList<SlotGradients, kUsualAdapters> factors;
  for (const auto& [id, wanted] : context.adapters) {
    const SlotGradients entry{state.pool.slot_of(id).value_or(kNone), pick(wanted, tables.routed, kRoutedExpertTargets),
                              pick(wanted, tables.shared, tables.shared_targets)};
    if (wants_any(entry.routed) || wants_any(entry.shared)) factors.push_back(entry);
  }
  if (factors.empty() && !step.input_gradient.defined() && !step.routing_gradient.defined() &&
      !step.shared_weights_gradient.defined()) {
    return;
  }
  const Fused fused{.slots = state.pool.lookup(step.batch),
                    .routed = tables.routed,
                    .shared = tables.shared,
                    .mean_rank = state.pool.mean_rank(),
                    .addend = step.input_gradient.defined() ? step.addend : TensorView(),
                    .faults = state.faults(),
                    .routed_preactivations = step.kept.routed,
                    .shared_preactivations = step.kept.shared};
  pass.backward({.batch = step.batch,
                 .fused = fused,
                 .output_gradient = step.output_gradient,
                 .input_gradient = step.input_gradient,
                 .routing_gradient = step.routing_gradient,
                 .shared_weights_gradient = step.shared_weights_gradient,
                 .factors = factors,
                 .accumulates = context.accumulates,
                 .workspace = context.workspace,
                 .stream = context.stream});
}

DenseBackward::DenseBackward(const LayerState& state, const BuiltinBackend& backend, Target target,
                             const TensorView& weight)
    : state_(state), backend_(backend), target_(target), weight_(weight) {
  if (state.on_host()) prepared();  // that costs nothing there, and fixes the instruction set with the forward's
}

const Differentiable& DenseBackward::prepared() const {
  std::call_once(once_, [&] {
    const AdapterRules& rules = state_.pool.rules();
    const MatrixShape& shape = rules.targets[static_cast<int>(target_)];
    pass_ = backend_.prepare_dense_backward({.device = rules.device,
                                             .dtype = rules.dtype,
                                             .in = shape.in,
                                             .out = shape.out,
                                             .weight = weight_,
                                             .threads = state_.threads,
                                             .max_adapters = state_.pool.capacity(),
                                             .max_rank = state_.pool.capacity() > 0 ? rules.max_rank : 0,
                                             .max_sms = state_.max_sms});
  });
  return *pass_;
}

void DenseBackward::run(const BackwardStep& step, const BackwardContext& context) const {
  const AdapterTables tables{.shared = {.down = state_.pool.table(target_)}, .shared_targets = {.down = target_}};
  run_backward(prepared(), state_, tables, step, context);
}

void clear(const TensorView& view, Stream stream) {
  if (!view.defined() || view.elements() == 0) return;
  TensorView zeros = view;
  zeros.data = constant_id(view.device, 0).data;  // zero in every type
  zeros.strides = {};
  copy(view, zeros, stream);
}

void clear_unreached(const BackwardContext& context, Target target) {
  if (context.accumulates) return;
  for (const AdapterGradients& adapter : context.adapters) {
    clear(adapter.factors[target].a, context.stream);
    clear(adapter.factors[target].b, context.stream);
  }
}

}  // namespace moiety
