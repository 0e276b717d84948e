#include "layer/compute/layer_rules.hpp"

#include <vector>

#include "core/text.hpp"
#include "moiety/communicator.hpp"

namespace moiety {

Cut factor_cut(const Options& options) {
  const Communicator* group = options.adapter_group.get();
  if (group == nullptr || options.max_adapters == 0) return {};
  if (group->size() > 1 && options.max_workspace_bytes > 0) {
    fail(ErrorCode::kUnsupported,
         "max_workspace_bytes: ranks would run different chunks, and fully sharded adapters need the same on all");
  }
  return {group->rank(), group->size()};
}

AdapterRules adapter_rules_of(const LayerWeights& weights, const Options& options) {
  std::vector<AdaptedMatrix> matrices;
  const auto add = [&](Target target, const Projection& projection) {
    if (!projection.weight.defined()) return;
    const Projection stack = projection.weight.ndim == 2 ? Projection{projection.weight.repeat(0)} : projection;
    matrices.push_back({target, {stack.experts(), stack.out(), stack.in()}});
  };
  add(Target::kGate, weights.routed.gate);
  add(Target::kUp, weights.routed.up);
  add(Target::kDown, weights.routed.down);
  add(Target::kSharedGate, weights.shared.gate);
  add(Target::kSharedUp, weights.shared.up);
  add(Target::kSharedDown, weights.shared.down);
  add(Target::kRouter, {weights.router.weight});
  add(Target::kSharedExpertGate, {weights.router.shared_gate});
  add(Target::kLatentIn, weights.latent_in);
  add(Target::kLatentOut, weights.latent_out);
  return {matrices, weights.routed.dtype(), weights.routed.down.weight.device, options.max_rank, factor_cut(options)};
}

}  // namespace moiety
