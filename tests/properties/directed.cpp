#include <utility>

#include "core/text.hpp"
#include "properties/scenario.hpp"

namespace moiety::test {
namespace {

using Scenarios = std::vector<Scenario>;
using enum DType;

constexpr Sizes kSmall{.experts = 4, .hidden = 128, .width = 64};
constexpr Sizes kRagged{.experts = 4, .hidden = 200, .width = 72};  // multiples of 8 only
constexpr Sizes kOdd{.experts = 5, .hidden = 67, .width = 35};

Sizes as(DType dtype, Sizes sizes) {
  sizes.dtype = dtype;
  return sizes;
}

Sizes with_shared(std::int64_t width, Sizes sizes) {
  sizes.shared_width = width;
  return sizes;
}

// The GPU picks a tile's shape from the mean rows of an expert.
void add_sizes(Scenarios& all) {
  for (const int rows : {1, 6, 24, 60, 110, 200, 700}) {
    all.push_back({.name = text("rows{}", rows), .tokens = 2 * rows, .sizes = {4, 256, 128}});
  }
  for (const int rows : {3, 30, 90, 330}) {
    all.push_back({.name = text("ragged_rows{}", rows), .tokens = 2 * rows, .sizes = kRagged});
    all.push_back(
        {.name = text("f16_rows{}", rows), .tokens = 2 * rows, .sizes = as(kF16, kSmall), .input_dtype = kF16});
  }
  all.push_back({.name = "one_token", .tokens = 1, .sizes = kSmall});
  all.push_back({.name = "odd", .sizes = kOdd});
  all.push_back({.name = "odd_f16", .tokens = 300, .sizes = as(kF16, kOdd)});
  all.push_back({.name = "odd_f32", .tokens = 300, .sizes = as(kF32, kOdd), .input_dtype = kF32});
  all.push_back({.name = "tiny", .tokens = 40, .sizes = {2, 3, 1}});
  all.push_back({.name = "deep", .tokens = 20, .sizes = {2, 2120, 72}, .ranks = {16, 40}});
  all.push_back({.name = "wide", .tokens = 20, .sizes = {2, 72, 2120}, .ranks = {16, 40}});
  all.push_back({.name = "large", .tokens = 150, .sizes = {3, 768, 384}});
  all.push_back({.name = "most_experts", .tokens = 40, .sizes = {1024, 16, 8}, .config = {32}, .ranks = {2, 3}});
  all.push_back({.name = "long_batch", .tokens = 9000, .sizes = {64, 32, 16}, .config = {4}, .routes = Routes::kHoles});
  // Paths of the GPU that small shapes miss.
  all.push_back({.name = "tile_16x128", .tokens = 16, .sizes = {160, 40, 264}, .config = {16}, .ranks = {4, 20}});
  all.push_back({.name = "short_plan_two_tiles",
                 .tokens = 16,
                 .sizes = with_shared(40, {2, 128, 64}),
                 .routes = Routes::kRepeats});
  all.push_back({.name = "input_beyond_l2",
                 .tokens = 3100,
                 .sizes = with_shared(8, {40, 2048, 8}),
                 .ranks = {2, 17},
                 .routes = Routes::kSkewed});
  all.push_back({.name = "most_bins",
                 .tokens = 200,
                 .sizes = {1024, 8, 8},
                 .ranks = std::vector<int>(kMaxAdapters, 1),
                 .factoring = Factoring::kSharedOuter});
}

void add_adapters(Scenarios& all) {
  all.push_back({.name = "no_pool", .tokens = 100, .sizes = kSmall, .ranks = {}});
  for (const int tokens : {20, 400}) {
    const auto add = [&](const char* name, Scenario scenario) {
      scenario.name = text("{}_tokens{}", name, tokens);
      scenario.tokens = tokens;
      all.push_back(std::move(scenario));
    };
    add("ranks", {.sizes = {2, 136, 64}, .ranks = {1, 4, 17, 24, 65, 128, 256}});
    add("shared_a", {.sizes = kSmall, .ranks = {8, 32, 80}, .factoring = Factoring::kSharedA});
    add("shared_outer", {.sizes = kSmall, .factoring = Factoring::kSharedOuter});
    add("subsets", {.sizes = kSmall, .ranks = {3, 8, 16, 20, 33, 48, 5}, .factoring = Factoring::kSubsets});
    add("attached", {.sizes = kOdd, .ranks = {1, 5, 12, 21}, .factoring = Factoring::kMixed, .attached = true});
    add("requests", {.sizes = kSmall, .ranks = {16, 40, 8, 24}, .by_request = true, .slot_limits = true});
    add("shared_expert", {.sizes = with_shared(200, kSmall), .shared_weights = true});
    add("hooks", {.sizes = with_shared(40, kRagged), .after_gate_up = true, .after_down = true});
  }
  all.push_back({.name = "greatest_rank", .sizes = {2, 40, 24}, .ranks = {kMaxRank, 300}});
  for (const auto& [adapters, tokens] : {std::pair{90, 120}, std::pair{300, 700}}) {
    all.push_back({.name = text("adapters{}", adapters),
                   .tokens = tokens,
                   .sizes = {2, 64, 32},
                   .ranks = std::vector<int>(adapters, 4),
                   .factoring = Factoring::kMixed});
  }
  all.push_back({.name = "adapters_as_hooks",
                 .sizes = with_shared(40, kOdd),
                 .config = {.top_k = 2, .weight_on_input = true},
                 .ranks = {5, 40},
                 .adapters_as_hooks = true});
  all.push_back({.name = "deep_as_hooks", .tokens = 5, .sizes = {2, 1100, 16}, .adapters_as_hooks = true});
}

void add_layouts(Scenarios& all) {
  using enum WeightLayout;
  for (const auto& [name, layout] : {std::pair{"gate_then_up", kGateThenUp},
                                     {"up_then_gate", kUpThenGate},
                                     {"interleaved", kInterleaved},
                                     {"transposed", kTransposed},
                                     {"padded", kPadded},
                                     {"unaligned", kUnaligned}}) {
    all.push_back({.name = text("weights_{}", name), .sizes = kRagged, .weight_layout = layout});
  }
  for (const auto& [name, layout] : {std::pair{"padded", CallLayout::kPadded},
                                     {"unaligned", CallLayout::kUnaligned},
                                     {"every_other", CallLayout::kEveryOther},
                                     {"transposed", CallLayout::kTransposed}}) {
    all.push_back({.name = text("call_{}", name), .sizes = kRagged, .call_layout = layout, .output_dtype = kBF16});
  }
  all.push_back({.name = "wide_types", .sizes = kSmall, .input_dtype = kF32, .id_dtype = kI64});
  all.push_back({.name = "narrow_types", .sizes = kSmall, .output_dtype = kF16, .routing_dtype = kBF16});
  all.push_back({.name = "in_place", .tokens = 600, .sizes = with_shared(64, kSmall), .in_place = true});
}

void add_options(Scenarios& all) {
  for (const auto& [name, routes] : {std::pair{"skewed", Routes::kSkewed},
                                     {"same", Routes::kSame},
                                     {"holes", Routes::kHoles},
                                     {"repeats", Routes::kRepeats}}) {
    // The mean is low, but one expert may have many tiles.
    all.push_back({.name = text("routes_{}", name), .tokens = 300, .sizes = {48, 64, 32}, .routes = routes});
    // Too many to stay in the plan's registers, and for a crowded expert too many for its list.
    all.push_back({.name = text("long_routes_{}", name), .tokens = 1100, .sizes = {48, 32, 16}, .routes = routes});
  }
  all.push_back({.name = "expert_map", .sizes = kSmall, .expert_map = true});

  using enum ActivationKind;
  const Sizes biased{.experts = 4, .hidden = 128, .width = 72, .biased = true};
  const Sizes ungated{.experts = 4, .hidden = 128, .width = 136, .gated = false, .shared_width = 72};
  all.push_back({.name = "gelu", .sizes = kSmall, .config = {2, {kGelu}}});
  all.push_back({.name = "gelu_tanh", .sizes = kSmall, .config = {2, {kGeluTanh}}});
  all.push_back({.name = "ungated", .sizes = ungated, .config = {2, {kRelu2}}});
  all.push_back({.name = "ungated_long", .tokens = 400, .sizes = ungated, .config = {2, {.kind = kGelu, .limit = 1}}});
  all.push_back({.name = "clamped_biased", .sizes = biased, .config = {2, {kSilu, 1.702F, 1, 1}}});
  all.push_back({.name = "weight_on_input",
                 .sizes = with_shared(64, biased),
                 .config = {.top_k = 2, .weight_on_input = true, .routed_scaling_factor = 2.5F}});
  all.push_back({.name = "no_combine",
                 .sizes = biased,
                 .config = {.top_k = 3, .routed_scaling_factor = 0.5F, .no_combine = true},
                 .routes = Routes::kHoles});
}

void add_routers(Scenarios& all) {
  using enum Scoring;
  const auto add = [&](const char* name, std::int64_t tokens, Sizes sizes, int top_k, RouterScenario router) {
    all.push_back({.name = text("router_{}", name),
                   .tokens = tokens,
                   .sizes = sizes,
                   .config = {top_k},
                   .router = router,
                   .ranks = {4, 19}});
  };
  add("softmax", 24, {16, 128, 32}, 4, {});
  add("renormalized", 1100, {60, 72, 8}, 8, {.config = {.renormalize = true}});
  add("topk_softmax", 200, {33, 67, 8}, 4, {.config = {kTopKSoftmax}, .dtype = kF32, .biased = true});
  add("sigmoid_groups", 150, {64, 64, 8}, 8,
      {.config = {kSigmoid, true, 8, 4, GroupScore::kTopTwoSum}, .selection_biased = true});
  add("softmax_groups", 60, {40, 64, 8}, 6, {.config = {kSoftmax, false, 5, 2}, .dtype = kF16});
  add("plain_capped", 60, {8, 64, 8}, 1, {.config = {.scoring = kPlain, .soft_cap = 2}, .biased = true});
  add("sparse_mixer", 60, {16, 64, 8}, 2, {.config = {.scoring = kSparseMixer, .jitter = 0.1F}});
  add("deep", 70, {5, 2120, 8}, 2, {});
  add("most_experts", 20, {1024, 8, 8}, 32, {.config = {.renormalize = true}});
  add("shared_gate", 60, {.experts = 6, .hidden = 72, .width = 24, .shared_width = 40, .shared_gate = true}, 2, {});
  add("latent", 60, {.experts = 6, .hidden = 136, .width = 24, .biased = true, .shared_width = 40, .latent = 72}, 2,
      {});
}

// With few tokens the CPU decodes in registers, and with many through a buffer. A block of its depth is 1024.
void add_codings(Scenarios& all) {
  for (const Coding& coding : all_codings()) {
    const auto add = [&](const char* name, Scenario scenario) {
      scenario.name = text("{}_{}", coding.name, name);
      scenario.codings = {coding};
      all.push_back(std::move(scenario));
    };
    add("odd", {.tokens = 30, .sizes = with_shared(40, {5, 131, 67})});
    add("deep_f16", {.tokens = 9, .sizes = {2, 1100, 24, kF16}, .ranks = {8}, .input_dtype = kF16});
    // For the GPU's two longer tiles.
    add("rows50", {.tokens = 100, .sizes = {4, 200, 72}, .ranks = {8, 24}});
    add("rows150", {.tokens = 300, .sizes = {4, 264, 136}, .ranks = {8}});
  }
  for (const bool hooked : {false, true}) {
    all.push_back({.name = hooked ? "mixed_by_product_hooked" : "mixed_by_product",
                   .sizes = with_shared(48, kRagged),
                   .after_gate_up = hooked,
                   .codings = {coding_called("int4_act_order"),
                               coding_called("int4"),
                               coding_called("nvfp4"),
                               {},
                               {},
                               coding_called("int8_act_order")}});
  }
  const std::vector<Coding> mixed{
      coding_called("int4_act_order"), coding_called("nvfp4"), {}, coding_called("fp8_block")};
  for (const WeightLayout layout : {WeightLayout::kTransposed, WeightLayout::kPadded, WeightLayout::kUnaligned}) {
    all.push_back({.name = text("mixed_codings_layout{}", static_cast<int>(layout)),
                   .sizes = with_shared(48, kRagged),
                   .after_gate_up = layout == WeightLayout::kPadded,
                   .weight_layout = layout,
                   .codings = mixed});
  }
  // From 1024 tokens on, a GPU puts a token's row in the order of all its experts at once.
  all.push_back({.name = "int4_act_order_long",
                 .tokens = 1030,
                 .sizes = with_shared(8, {4, 72, 8}),
                 .codings = {coding_called("int4_act_order")}});
  all.push_back({.name = "int4_act_order_latent",
                 .sizes = {.experts = 4, .hidden = 136, .width = 40, .biased = true, .shared_width = 40, .latent = 72},
                 .router = RouterScenario(),
                 .codings = {coding_called("int4_act_order")}});
}

}  // namespace

std::vector<Scenario> directed_scenarios() {
  Scenarios all;
  add_sizes(all);
  add_adapters(all);
  add_layouts(all);
  add_options(all);
  add_routers(all);
  add_codings(all);
  return all;
}

}  // namespace moiety::test
