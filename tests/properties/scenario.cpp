#include "properties/scenario.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace moiety::test {
namespace {

template <class Enum>
const char* name_in(Enum value, std::initializer_list<const char*> names) {
  return names.begin()[static_cast<int>(value)];
}

std::string describe(const RouterScenario& router) {
  const RouterConfig& config = router.config;
  return text("  router {} {}, renormalize {}, {} of {} groups by {}, soft cap {}, bias {}, selection bias {}\n",
              name_of(router.dtype), name_in(config.scoring, {"softmax", "topk_softmax", "sigmoid", "plain", "mixer"}),
              config.renormalize, config.top_groups, config.groups, name_in(config.group_score, {"max", "top two"}),
              config.soft_cap, router.biased, router.selection_biased);
}

std::string describe_flags(const Scenario& scenario) {
  const std::pair<bool, const char*> flags[] = {
      {!scenario.sizes.gated, "ungated"},
      {scenario.sizes.biased, "biased"},
      {scenario.sizes.shared_gate, "shared_gate"},
      {scenario.config.weight_on_input, "weight_on_input"},
      {scenario.config.no_combine, "no_combine"},
      {scenario.attached, "attached"},
      {scenario.by_request, "by_request"},
      {scenario.slot_limits, "slot_limits"},
      {scenario.adapters_as_hooks, "adapters_as_hooks"},
      {scenario.after_gate_up, "after_gate_up"},
      {scenario.after_down, "after_down"},
      {scenario.expert_map, "expert_map"},
      {scenario.shared_weights, "shared_weights"},
      {scenario.in_place, "in_place"},
  };
  std::string names;
  for (const auto& [set, name] : flags) names += set ? text(" {}", name) : "";
  for (const Coding& coding : scenario.codings) names += " " + coding.name;
  return names;
}

class Dice {
 public:
  explicit Dice(std::uint64_t seed) : source_(seed) {}

  int from(std::int64_t lowest, std::int64_t highest) { return static_cast<int>(source_.pick(lowest, highest)); }
  bool one_in(int count) { return from(1, count) == 1; }
  template <class T>
  T among(std::initializer_list<T> values) {
    return values.begin()[from(0, std::ssize(values) - 1)];
  }
  template <class Enum>
  Enum up_to(Enum last) {
    return static_cast<Enum>(from(0, static_cast<int>(last)));
  }
  DType float_type() { return among({DType::kBF16, DType::kF16, DType::kF32}); }

 private:
  Tensors source_;
};

void draw_layer(Dice& dice, Scenario& scenario) {
  const int multiple = dice.among({1, 8, 8, 64});
  const auto size = [&] { return multiple * dice.from(std::max(5 / multiple, 1), 256 / multiple); };
  Sizes& sizes = scenario.sizes;
  sizes = {.experts = dice.from(1, 12),
           .hidden = size(),
           .width = size(),
           .dtype = dice.among({DType::kBF16, DType::kBF16, DType::kF16, DType::kF16, DType::kF32}),
           .gated = !dice.one_in(4),
           .biased = dice.one_in(3),
           .shared_width = dice.one_in(3) ? size() : 0};
  scenario.config = {.top_k = dice.from(1, std::min<std::int64_t>(sizes.experts, 5)),
                     .activation = {.kind = dice.up_to(ActivationKind::kRelu2)},
                     .weight_on_input = dice.one_in(4),
                     .routed_scaling_factor = dice.among({1.F, 2.5F}),
                     .no_combine = sizes.shared_width == 0 && dice.one_in(4)};
  if (dice.one_in(3)) scenario.config.activation = {scenario.config.activation.kind, 1.702F, 1.5F, 1};
  if (!dice.one_in(4)) return;

  RouterScenario& router = scenario.router.emplace();
  router = {.config = {.scoring = dice.up_to(Scoring::kSigmoid),
                       .renormalize = dice.one_in(2),
                       .soft_cap = dice.among({0.F, 2.F})},
            .dtype = dice.float_type(),
            .biased = dice.one_in(2),
            .selection_biased = dice.one_in(2)};
  sizes.shared_gate = sizes.shared_width > 0 && dice.one_in(2);
  sizes.latent = !scenario.config.no_combine && dice.one_in(3) ? size() : 0;
}

void draw_adapters(Dice& dice, Scenario& scenario) {
  scenario.ranks.resize(dice.from(1, 5));
  for (int& rank : scenario.ranks) rank = dice.from(1, dice.among({8, 20, 20, 70}));
  scenario.factoring = dice.up_to(Factoring::kMixed);
  scenario.attached = dice.one_in(3);
  scenario.by_request = dice.one_in(4);
  scenario.slot_limits = dice.one_in(4);
  scenario.adapters_as_hooks = dice.one_in(8);
  scenario.after_gate_up = dice.one_in(6);
  scenario.after_down = dice.one_in(6);
}

void draw_call(Dice& dice, Scenario& scenario) {
  const int rows = dice.from(1, dice.among({2, 16, 40, 130, 300}));
  scenario.tokens = std::min<std::int64_t>(rows * scenario.sizes.experts, 1000) / scenario.config.top_k;
  scenario.routes = dice.up_to(Routes::kRepeats);
  scenario.expert_map = !scenario.router && dice.one_in(4);
  scenario.shared_weights = !scenario.router && scenario.sizes.shared_width > 0 && dice.one_in(2);
  scenario.in_place = !scenario.config.no_combine && dice.one_in(4);
  scenario.weight_layout = dice.up_to(WeightLayout::kUnaligned);
  scenario.call_layout = dice.one_in(3) ? CallLayout::kContiguous : dice.up_to(CallLayout::kTransposed);
  scenario.input_dtype = dice.one_in(2) ? scenario.sizes.dtype : dice.float_type();
  scenario.output_dtype = dice.float_type();
  scenario.routing_dtype = dice.float_type();
  scenario.id_dtype = dice.among({DType::kI32, DType::kI64});
}

void draw_codings(Dice& dice, Scenario& scenario) {
  scenario.codings.resize(dice.among({1, 1, 4}));
  for (Coding& coding : scenario.codings) coding = all_codings()[dice.from(0, std::ssize(all_codings()) - 1)];
  if (scenario.codings.size() > 1) scenario.codings[dice.from(0, 3)] = {};
}

}  // namespace

std::string describe(const Scenario& scenario) {
  const Sizes& sizes = scenario.sizes;
  const Activation& activation = scenario.config.activation;
  std::string ranks;
  for (std::size_t i = 0; i < std::min<std::size_t>(scenario.ranks.size(), 12); ++i) {
    ranks += text(" {}", scenario.ranks[i]);
  }
  return text("{}, seed {}: T {} E {} k {} H {} I {} shared I {} latent {}, {} rows for each expert, {} routes\n",
              scenario.name, scenario.seed, scenario.tokens, sizes.experts, scenario.config.top_k, sizes.hidden,
              sizes.width, sizes.shared_width, sizes.latent, scenario.tokens * scenario.config.top_k / sizes.experts,
              name_in(scenario.routes, {"uniform", "skewed", "same", "holed", "repeating"})) +
         text("  weights {} {}; call {}: input {} output {} routing {} {}\n", name_of(sizes.dtype),
              name_in(scenario.weight_layout,
                      {"separate", "gate then up", "up then gate", "interleaved", "transposed", "padded", "unaligned"}),
              name_in(scenario.call_layout, {"contiguous", "padded", "unaligned", "every other", "transposed"}),
              name_of(scenario.input_dtype), name_of(scenario.output_dtype), name_of(scenario.id_dtype),
              name_of(scenario.routing_dtype)) +
         (scenario.router ? describe(*scenario.router) : "") +
         text("  {} alpha {} limit {} offset {}, scaled by {}; {} adapters, {}, ranks{};{}",
              name_in(activation.kind, {"silu", "gelu", "gelu_tanh", "relu2"}), activation.alpha, activation.limit,
              activation.up_offset, scenario.config.routed_scaling_factor, scenario.ranks.size(),
              name_in(scenario.factoring, {"own factors", "shared A", "shared outer", "subsets", "mixed"}), ranks,
              describe_flags(scenario));
}

Scenario random_scenario(std::uint64_t seed) {
  Scenario scenario{.name = text("random{}", seed), .seed = seed, .directed = false};
  Dice dice(seed);
  draw_layer(dice, scenario);
  draw_adapters(dice, scenario);
  draw_call(dice, scenario);
  return scenario;
}

Scenario random_quantized_scenario(std::uint64_t seed) {
  Scenario scenario = random_scenario(~seed);
  scenario.name = text("quantized_random{}", seed);
  Dice dice(seed);
  draw_codings(dice, scenario);
  return scenario;
}

}  // namespace moiety::test
