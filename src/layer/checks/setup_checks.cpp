#include "layer/checks/setup_checks.hpp"

#include <bitset>

#include "core/field_checks.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "layer/checks/weight_checks.hpp"

namespace moiety {
namespace {

bool given(const Projection& projection) { return projection.weight.defined() || projection.bias.defined(); }
bool given(const ExpertWeights& weights) { return given(weights.gate) || given(weights.up) || given(weights.down); }

void check_weights(std::string_view owner, const ExpertWeights& weights, const Projection& model, std::int64_t experts,
                   std::int64_t hidden) {
  check_outline(owner, "down", weights.down, experts, hidden);
  check_range({owner, "down.weight's number of experts"}, weights.experts(), 1, kMaxExperts);
  check_range({owner, "down.weight's hidden size"}, weights.hidden(), 1, kMaxMatrixSize);
  check_range({owner, "down.weight's width"}, weights.width(), 1, kMaxMatrixSize);
  check_projection(owner, "down", weights.down, model, weights.experts(), weights.hidden(), weights.width());
  check_projection(owner, "up", weights.up, model, weights.experts(), weights.width(), weights.hidden());
  if (given(weights.gate)) {
    check_projection(owner, "gate", weights.gate, model, weights.experts(), weights.width(), weights.hidden());
  }
}

void check_shared(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared,
                  std::int64_t hidden) {
  if (!given(shared)) return;
  check_weights("shared", shared, routed.down, 1, hidden);
  if (shared.gated() != routed.gated()) {
    fail(ErrorCode::kUnsupported, "shared.gate: the routed and the shared experts must both have a gate, or neither");
  }
  if (config.no_combine) {
    fail(ErrorCode::kInvalidArgument, "no_combine: an output of shape [T, k, H] has no place for the shared expert");
  }
}

void check_router_config(const RouterConfig& config, std::int64_t experts, int top_k) {
  check_fields(config);
  if (experts % config.groups != 0) {
    fail(ErrorCode::kInvalidArgument, "router.groups: {} experts do not split into {} groups", experts, config.groups);
  }
  const std::int64_t group_size = experts / config.groups;
  if (top_k > config.top_groups * group_size) {
    fail(ErrorCode::kInvalidArgument, "top_k: it is {}, but the router chooses among {} experts", top_k,
         config.top_groups * group_size);
  }
  if (config.group_score == GroupScore::kTopTwoSum && group_size < 2 && config.top_groups < config.groups) {
    fail(ErrorCode::kInvalidArgument, "router.group_score: a group of one expert has no top two");
  }
}

void check_router(const LayerConfig& config, const LayerWeights& weights, std::int64_t hidden) {
  const RouterWeights& router = weights.router;
  const Device device = weights.routed.down.weight.device;
  check_tensor("router.weight", router.weight, Holds::kFloats, device, {kAnySize, hidden});
  const std::int64_t experts = router.weight.shape[0];
  check_range("router.weight's number of experts", experts, 1, kMaxExperts);
  check_optional("router.bias", router.bias, Holds::kFloats, device, {experts});
  check_optional("router.selection_bias", router.selection_bias, Holds::kFloats, device, {experts});
  check_optional("router.shared_gate", router.shared_gate, Holds::kFloats, device, {1, hidden});
  check_optional("router.expert_scale", router.expert_scale, Holds::kFloats, device, {experts});
  if (router.shared_gate.defined() && !weights.shared.defined()) {
    fail(ErrorCode::kInvalidArgument, "router.shared_gate: the layer has no shared expert");
  }
  check_router_config(config.router, experts, config.experts.top_k);
  if (config.router.scoring == Scoring::kSparseMixer && (config.router.groups > 1 || router.selection_bias.defined())) {
    fail(ErrorCode::kUnsupported, "router.scoring: SparseMixer takes neither groups nor a selection bias");
  }
}

void check_local_experts(const std::vector<int>& local_experts, std::int64_t experts, std::int64_t held) {
  std::bitset<kMaxExperts> seen;
  for (const int expert : local_experts) {
    check_range("local_experts", expert, 0, experts - 1);
    if (seen[expert]) fail(ErrorCode::kInvalidArgument, "local_experts: expert {} is listed twice", expert);
    seen[expert] = true;
  }
  const std::int64_t expected = local_experts.empty() ? experts : std::ssize(local_experts);
  if (held != expected) {
    fail(ErrorCode::kInvalidArgument, "routed: it holds {} experts, but {} has {}", held,
         local_experts.empty() ? "router.weight" : "local_experts", expected);
  }
}

// Returns the hidden size outside the projections.
std::int64_t check_latent(const ExpertsConfig& config, const LayerWeights& weights) {
  const std::int64_t latent = weights.routed.hidden();
  if (!given(weights.latent_in) && !given(weights.latent_out)) return latent;
  check_outline("latent_in", "", weights.latent_in, 1, latent);
  const std::int64_t hidden = weights.latent_in.in();
  check_range("latent_in.weight's hidden size", hidden, 1, kMaxMatrixSize);
  check_projection("latent_in", "", weights.latent_in, weights.routed.down, 1, latent, hidden);
  check_projection("latent_out", "", weights.latent_out, weights.routed.down, 1, hidden, latent);
  if (config.no_combine) {
    fail(ErrorCode::kUnsupported, "no_combine: this layer's latent projection applies to the experts' sum");
  }
  return hidden;
}

}  // namespace

void check_experts(const ExpertsConfig& config, const ExpertWeights& routed, const ExpertWeights& shared) {
  check_fields(config);
  check_weights("routed", routed, routed.down, kAnySize, kAnySize);
  check_shared(config, routed, shared, routed.hidden());
}

void check_layer(const LayerConfig& config, const LayerWeights& weights, const LayerOptions& options) {
  check_experts(config.experts, weights.routed, {});
  const std::int64_t hidden = check_latent(config.experts, weights);
  check_shared(config.experts, weights.routed, weights.shared, hidden);
  check_router(config, weights, hidden);
  check_local_experts(options.local_experts, weights.router.weight.shape[0], weights.routed.experts());
}

}  // namespace moiety
