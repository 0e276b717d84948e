#include "bench/contenders.hpp"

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
  Contenders contenders(model, results);
  const std::vector<int> slots = contenders.load_adapters(model);
  for (const std::int64_t tokens : token_counts) {
    for (const int adapters : {0, kAdapters}) contenders.measure(model, tokens, std::span(slots).first(adapters));
  }
}

}  // namespace moiety::bench
