#include "properties/sample.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moiety::test {
namespace {

void share_a(Adapter& adapter, Target gate, Target up) {
  if (adapter[gate].defined()) adapter[up].a = adapter[gate].a;
}

Adapter draw_adapter(Sample& sample, int index) {
  Tensors& tensors = sample.tensors;
  const int rank = sample.scenario.ranks[index];
  Factoring factoring = sample.scenario.factoring;
  if (factoring == Factoring::kMixed) factoring = static_cast<Factoring>(index % static_cast<int>(factoring));

  Adapter adapter;
  if (factoring == Factoring::kSubsets) {
    // Seven adapters cover the subsets of gate, up and down.
    const int subset = (index + 5) % 7 + 1;
    for (int index_of_target = 0; index_of_target < kTargets; ++index_of_target) {
      if ((subset >> index_of_target % 3 & 1) == 0) continue;
      const auto target = static_cast<Target>(index_of_target);
      adapter[target] = random_adapter(tensors, sample.weights, tensors.pick((rank + 1) / 2, rank), {target})[target];
    }
  } else {
    adapter = random_adapter(tensors, sample.weights, rank);
  }

  if (factoring == Factoring::kSharedA) {
    share_a(adapter, Target::kGate, Target::kUp);
    share_a(adapter, Target::kSharedGate, Target::kSharedUp);
  }
  if (factoring == Factoring::kSharedOuter) {
    for (TensorView* factor : {&adapter[Target::kGate].a, &adapter[Target::kUp].a, &adapter[Target::kDown].b}) {
      if (factor->defined()) *factor = factor->slice(0, 0, 1);
    }
  }
  // Every other shared A has two scales, and so cannot be shrunk once.
  const bool one_scale = factoring == Factoring::kSharedA && index % 2 == 0;
  for (Lora& lora : adapter.targets) lora.scale = one_scale ? 0.6F : static_cast<float>(tensors.pick(40, 80)) / 100;
  return adapter;
}

std::vector<std::int64_t> draw_experts(Sample& sample) {
  const Scenario& scenario = sample.scenario;
  const std::int64_t count = sample.expert_map.defined() ? sample.expert_map.shape[0] : scenario.sizes.experts;
  std::vector<std::int64_t> ids;
  while (std::ssize(ids) < scenario.config.top_k) {
    std::int64_t id = sample.tensors.pick(0, count - 1);
    if (scenario.routes == Routes::kSkewed) id = sample.tensors.pick(0, sample.tensors.pick(0, id));
    if (scenario.routes == Routes::kSame) id = count - 1 - std::ssize(ids);
    if (scenario.routes == Routes::kHoles && sample.tensors.pick(0, 1) == 0) id = -1;
    const bool repeats = scenario.routes == Routes::kRepeats && !ids.empty() && sample.tensors.pick(0, 1) == 0;
    if (repeats || id < 0 || std::ranges::count(ids, id) == 0) ids.push_back(repeats ? ids.front() : id);
  }
  return ids;
}

Tokens draw_tokens(Sample& sample) {
  const Scenario& scenario = sample.scenario;
  Tensors& tensors = sample.tensors;
  const auto weight = [&] { return static_cast<float>(tensors.pick(64, 255)) / 256; };
  const std::int64_t hidden = scenario.sizes.hidden;
  const std::vector<float> inputs = values_of(tensors.random(scenario.input_dtype, {scenario.tokens, hidden}));
  const std::int64_t adapters = std::ssize(scenario.ranks);

  Tokens tokens(scenario.tokens);
  for (std::int64_t i = 0; i < scenario.tokens; ++i) {
    Token& token = tokens[i];
    token.input.assign(inputs.begin() + i * hidden, inputs.begin() + (i + 1) * hidden);
    if (!scenario.router) token.experts = draw_experts(sample);
    token.weights.resize(token.experts.size());
    std::ranges::generate(token.weights, weight);
    token.shared_weight = weight();
    // The first tokens try each adapter in turn.
    const bool same_request = scenario.by_request && i > adapters && tensors.pick(0, 3) > 0;
    token.adapter = i < adapters ? i : same_request ? tokens[i - 1].adapter : tensors.pick(-1, adapters - 1);
  }
  return tokens;
}

}  // namespace

Sample::Sample(const Scenario& scenario)
    : scenario(scenario), tensors(scenario.seed), weights(random_layer(tensors, scenario.sizes)) {
  encode_randomly(tensors, weights, scenario.codings);
  const std::int64_t experts = scenario.sizes.experts;
  if (const auto& router = scenario.router) {
    weights.router.weight = tensors.random(router->dtype, {experts, scenario.sizes.hidden},
                                           1 / std::sqrt(static_cast<float>(scenario.sizes.hidden)));
    if (router->biased) weights.router.bias = tensors.random(router->dtype, {experts}, 0.5F);
    if (router->selection_biased) weights.router.selection_bias = tensors.random(DType::kF32, {experts}, 0.1F);
  } else {
    weights.router = {};
  }
  for (int index = 0; index < std::ssize(scenario.ranks); ++index) adapters.push_back(draw_adapter(*this, index));

  if (scenario.expert_map) {
    // The local experts in reverse, after two that are elsewhere.
    std::vector<std::int64_t> map(experts + 2, -1);
    std::iota(map.rbegin(), map.rend() - 2, 0);
    expert_map = tensors.ids({experts + 2}, map, scenario.id_dtype);
  }
  if (scenario.slot_limits) {
    const std::int64_t slots = std::ssize(adapters);
    std::vector<std::int64_t> flags;
    std::vector<std::int64_t> limits;
    for (const int rank : scenario.ranks) {
      flags.push_back(flags.size() % 3 != 2);
      limits.push_back(tensors.pick((rank + 1) / 2, rank + 1));
    }
    enabled = tensors.ids({slots}, flags, scenario.id_dtype);
    ranks = tensors.ids({slots}, limits, scenario.id_dtype);
  }
  tokens = draw_tokens(*this);
  strangers = draw_tokens(*this);
}

}  // namespace moiety::test
