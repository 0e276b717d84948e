#include "bench/plain.hpp"

#include <cmath>

namespace moiety::bench {

Values plus(Values values, float scale, const Values& term) {
  for (std::size_t i = 0; i < values.size(); ++i) values[i] += scale * term[i];
  return values;
}

double norm(const Values& values) {
  double sum = 0;
  for (const double value : values) sum += value * value;
  return std::sqrt(sum);
}

// A back end rounds to the dtype about four times, each within half a unit in the last place. In f32 the rounding of
// the long sums matters more. FP8 activations keep four significant bits.
double tolerance(const WeightKind& kind) {
  if (kind.fp8_activations) return 0.08;
  return kind.dtype == DType::kBF16 ? 0x1p-6 : kind.dtype == DType::kF16 ? 0x1p-9 : 0x1p-14;
}

Values plain_update(const Machine& machine, const Lora& lora, int expert, const Values& x) {
  const auto own = [&](const TensorView& factor) { return factor.select(0, factor.shape[0] == 1 ? 0 : expert); };
  Values update = machine.multiply(own(lora.b), machine.multiply(own(lora.a), x));
  for (float& value : update) value *= lora.scale;
  return update;
}

Values plain_product(const Model& model, Target target, int expert, int adapter, const Values& x) {
  const Machine& machine = model.machine();
  const ExpertWeights& weights = model.weights();
  const Projection& projection = target == Target::kGate ? weights.gate
                                 : target == Target::kUp ? weights.up
                                                         : weights.down;
  const Values base = projection.quantized() ? machine.multiply_quantized(projection, expert, x)
                                             : machine.multiply(projection.weight.select(0, expert), x);
  return adapter < 0 ? base : plus(base, 1, plain_update(machine, model.adapter(adapter)[target], expert, x));
}

Values plain_output(const Model& model, int expert, int adapter, const Values& input) {
  const Values gate = plain_product(model, Target::kGate, expert, adapter, input);
  Values hidden = plain_product(model, Target::kUp, expert, adapter, input);
  for (std::size_t i = 0; i < hidden.size(); ++i) hidden[i] *= gate[i] / (1 + std::exp(-gate[i]));
  return plain_product(model, Target::kDown, expert, adapter, hidden);
}

}  // namespace moiety::bench
