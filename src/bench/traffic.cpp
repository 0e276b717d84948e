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

// Puts other adapters on a model's weights. It frees none before its end, since that would slow the next case.
class Variants {
 public:
  Variants(const Model& model, Results& results) : model_(model), results_(results), contenders_(model, results) {}

  /// Calls `measure(model, contenders, slots)`, or adds a failed row.
  template <class Measure>
  void with(const std::string& name, const std::vector<AdapterForm>& forms, Measure measure) {
    const std::string error = error_of([&] {
      const Model& adapted = kept_.emplace_back(model_.with_adapters(forms));
      measure(adapted, contenders_, contenders_.attach_adapters(adapted));
    });
    if (!error.empty()) results_.add(Row{.shape = model_.shape().name, .error = error, .traffic = name});
  }

 private:
  const Model& model_;
  Results& results_;
  std::vector<Model> kept_;
  Contenders contenders_;
};

}  // namespace

void measure_routes(const Model& model, TokenCounts token_counts, Results& results) {
  Contenders contenders(model, results);
  const std::vector<int> slots = contenders.attach_adapters(model);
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
  Variants variants(model, results);
  for (const auto& kind : kinds) {
    variants.with(kind.first, kind.second,
                  [&](const Model& adapted, Contenders& contenders, std::span<const int> slots) {
                    measure_each(adapted, token_counts, contenders, slots, {.name = kind.first});
                  });
  }
}

void measure_adapter_sweep(const Model& model, TokenCounts token_counts, Results& results) {
  Variants variants(model, results);
  for (const std::int64_t rank : {kRank, kRank / 2, 2 * kRank, 4 * kRank, 8 * kRank}) {
    const std::string name = text("rank {}", rank);
    const auto counts = rank == kRank ? std::vector{0, 1, 2, 4, 8, 16, 32, 64} : std::vector{kAdapters};
    const std::vector<AdapterForm> forms(counts.back(), {rank});
    variants.with(name, forms, [&](const Model& adapted, Contenders& contenders, std::span<const int> slots) {
      for (const std::int64_t tokens : token_counts) {
        for (const int count : counts) {
          contenders.measure(adapted, tokens, slots.first(count), {.name = count == 0 ? "no adapter" : name});
        }
      }
    });
  }
}

void measure_uniform(const Model& model, TokenCounts token_counts, Results& results) {
  Contenders contenders(model, results);
  measure_each(model, token_counts, contenders, contenders.attach_adapters(model), {.name = "uniform"});
}

void measure_requests(const Model& model, TokenCounts token_counts, Results& results) {
  Contenders contenders(model, results);
  measure_each(model, token_counts, contenders, contenders.attach_adapters(model),
               {.name = "by request", .by_request = true});
}

void measure_capped(const Model& model, TokenCounts token_counts, Results& results) {
  constexpr std::size_t kMebibytes = 512;
  Contenders contenders(model, results, kMebibytes << 20);
  measure_each(model, token_counts, contenders, contenders.attach_adapters(model),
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
    // A dispatcher gives each slab room for the most tokens of every rank. With 128 tokens a rank, that is 1024 rows
    // for 8 ranks and 4096 for 32.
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
