// Batches as servers meet them: uneven routes, many kinds of adapter, odd sizes, and masked slabs.
#include <algorithm>

#include "bench/contenders.hpp"
#include "core/text.hpp"

namespace moiety::bench {
namespace {

constexpr std::int64_t kLongestDecode = 256;

std::optional<Aim> aim_for(std::int64_t tokens) {
  return tokens <= kLongestDecode ? std::optional(Aim{.factor = 1.3, .extra_us = 12}) : std::nullopt;
}

void measure_each(const Model& model, TokenCounts token_counts, Contenders& contenders, std::span<const int> slots,
                  const Traffic& traffic) {
  for (const std::int64_t tokens : token_counts) contenders.measure(model, tokens, slots, traffic, aim_for(tokens));
}

}  // namespace

void measure_routes(const Model& model, TokenCounts token_counts, Results& results) {
  Contenders contenders(model, results);
  const std::vector<int> slots = contenders.load_adapters(model);
  measure_each(model, token_counts, contenders, slots, {.name = "Zipf routes", .routes = Traffic::kZipf});
  measure_each(model, token_counts, contenders, slots, {.name = "same experts", .routes = Traffic::kSameExperts});
}

void measure_adapter_kinds(const Model& model, TokenCounts token_counts, Results& results) {
  using Forms = std::vector<AdapterForm>;
  const std::pair<const char*, Forms> kinds[] = {
      {"one adapter", Forms(1)},
      {"64 adapters", Forms(64)},
      {"rank 8", Forms(kAdapters, {8})},
      {"rank 64", Forms(kAdapters, {64})},
      {"rank 128", Forms(kAdapters, {128})},
      {"mixed ranks", {{4}, {8}, {8}, {16}, {24}, {32}, {64}, {128}}},
      {"shared-outer", Forms(kAdapters, {.shared_outer = true})},
  };
  Contenders contenders(model, results);
  for (const auto& [name, forms] : kinds) {
    const std::string error = error_of([&, &name = name, &forms = forms] {
      const Model adapted = model.with_adapters(forms);
      measure_each(adapted, token_counts, contenders, contenders.load_adapters(adapted), {.name = name});
    });
    if (!error.empty()) results.add(Row{.shape = model.shape().name, .error = error, .traffic = name});
  }
}

void measure_uniform(const Model& model, TokenCounts token_counts, Results& results) {
  Contenders contenders(model, results);
  measure_each(model, token_counts, contenders, contenders.load_adapters(model), {.name = "uniform"});
}

void measure_requests(const Model& model, TokenCounts token_counts, Results& results) {
  Contenders contenders(model, results);
  measure_each(model, token_counts, contenders, contenders.load_adapters(model),
               {.name = "by request", .by_request = true});
}

void measure_capped(const Model& model, TokenCounts token_counts, Results& results) {
  constexpr std::size_t kMebibytes = 512;
  Contenders contenders(model, results, kMebibytes << 20);
  measure_each(model, token_counts, contenders, contenders.load_adapters(model),
               {.name = text("{} MiB workspace", kMebibytes)});
}

void measure_slabs(const Model& model, TokenCounts token_counts, Results& results) {
  Contenders contenders(model, results);
  const std::vector<int> slots = contenders.load_adapters(model);
  const Shape& shape = model.shape();
  for (const std::int64_t tokens : token_counts) {
    const auto measure = [&](std::int64_t capacity, bool fp8) {
      const std::string name = text("capacity {}{}", capacity, fp8 ? ", FP8 input" : "");
      contenders.measure(model, tokens, slots, {.name = name, .slab_rows = capacity, .fp8_input = fp8},
                         Aim{.factor = 1.25});
    };
    // A dispatcher reserves the ranks times the most tokens of one: 1024 and 4096 are those of 8 and 32 ranks of 128.
    const std::int64_t tight = 2 * ceil_div(tokens * shape.top_k, shape.experts) + 16;
    const std::int64_t usual = std::max<std::int64_t>(tight, 1024);
    model.machine().settle();
    measure(tight, false);
    if (usual > tight) measure(usual, false);
    measure(4 * usual, false);
    measure(4 * usual, true);
  }
}

}  // namespace moiety::bench
