#include "bench/check.hpp"
#include "bench/suites.hpp"
#include "bench/timing.hpp"

namespace moiety::bench {

Rates measure_rates(const Machine& machine, const WeightKind& kind) {
  Rates rates = machine.measure_rates(kind.dtype);
  if (!kind.fp8_activations) return rates;
  const std::optional<double> measured = machine.measure_fp8_rate();
  rates.fp8_operations_per_us = measured.value_or(2 * rates.operations_per_us);
  rates.fp8_source = measured ? "cuBLASLt" : "twice the bf16 rate, for want of cuBLASLt";
  return rates;
}

void measure_floors(const Model& model, TokenCounts token_counts, Results& results) {
  constexpr int kRounds = 7;
  Experts experts = model.experts();
  const std::vector<int> slots = model.load_adapters(experts.adapters());
  for (const std::int64_t tokens : token_counts) {
    for (const int adapters : {0, kAdapters}) {
      Row row{.shape = model.shape().name, .tokens = tokens, .adapters = adapters};
      row.error = error_of([&] {
        const Batches batches(model, tokens, std::span(slots).first(adapters));
        const Timer timer = checked_timer(model, batches, experts);
        row.floor_us = batches.floor_us(model, results.report.rates);
        row.time_us = interleaved_medians({&timer, 1}, kRounds).front();
      });
      results.add(row);
    }
  }
}

}  // namespace moiety::bench
