// The activations and their derivatives, for any instruction set (see multiply.hpp). The activations are right to a few
// units in the last place of f32.
#pragma once

#include "backends/cpu/kernels/multiply.hpp"

namespace moiety::cpu {
namespace {  // NOLINT(google-build-namespaces): each instruction set needs its own copy

template <class Isa>
class Activator {
 public:
  static void activate(const Activation& activation, const Sums* gate, Sums* up, int tokens) {
    for (int token = 0; token < tokens; ++token) {
      for (int column = 0; column < kPanelWidth; column += sizeof(Floats) / sizeof(float)) {
        float* values = up[token].values + column;
        Floats result = at_most(load_vector<Floats>(values), activation.limit);
        if (gate == nullptr) {
          result = apply(activation, result);
        } else {
          const Floats gates = at_most(load_vector<Floats>(gate[token].values + column), activation.limit);
          result = apply(activation, gates) * (at_least(result, -activation.limit) + activation.up_offset);
        }
        __builtin_memcpy(values, &result, sizeof(result));
      }
    }
  }

  static float differentiate(const Activation& activation, float weight, Sums* gate, Sums* up, Sums* values,
                             int panels) {
    const float limit = activation.limit;
    const auto store = [](float* to, Floats vector) { __builtin_memcpy(to, &vector, sizeof(vector)); };
    Floats products{};
    for (int panel = 0; panel < panels; ++panel) {
      for (int column = 0; column < kPanelWidth; column += sizeof(Floats) / sizeof(float)) {
        float* firsts = (gate != nullptr ? gate : up)[panel].values + column;
        const auto first = load_vector<Floats>(firsts);
        const auto gradient = load_vector<Floats>(values[panel].values + column);
        auto [value, slope] = apply_with_slope(activation, at_most(first, limit));
        if (gate != nullptr) {
          float* ups = up[panel].values + column;
          const auto second = load_vector<Floats>(ups);
          store(ups, (second < 0 ? -second : second) > limit ? Floats{} : weight * gradient * value);
          const Floats factor = at_least(at_most(second, limit), -limit) + activation.up_offset;
          value *= factor;
          slope *= factor;
        }
        store(firsts, first > limit ? Floats{} : weight * gradient * slope);
        store(values[panel].values + column, weight * value);
        products = Isa::fma(value, gradient, products);
      }
    }
    return Isa::totals(products, products, products, products)[0];
  }

 private:
  using Floats = typename Isa::Floats;
  using Ints = typename Isa::Ints;

  static Floats all(float value) { return value - Floats{}; }
  // These two keep a NaN.
  static Floats at_most(Floats values, float limit) { return values > limit ? all(limit) : values; }
  static Floats at_least(Floats values, float limit) { return values < limit ? all(limit) : values; }

  template <int kTerms>
  static Floats polynomial(Floats x, const float (&highest_first)[kTerms]) {
    Floats sum = all(highest_first[0]);
#pragma GCC unroll 8
    for (int term = 1; term < kTerms; ++term) sum = Isa::fma(sum, x, all(highest_first[term]));
    return sum;
  }

  // 2^n e^r with |r| <= ln(2) / 2. At the ends of the range 2^n has the bits of zero and of infinity.
  static Floats exp(Floats x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // leaves n's biased exponent in the low bits
    constexpr float kLog2E = 1.44269504F;
    constexpr float kLn2High = 0.693359375F;
    constexpr float kLn2Low = -2.12194440e-4F;
    x = at_most(at_least(x, -88), 89);
    const Floats rounded = Isa::fma(x, all(kLog2E), all(kRounder));
    const Floats n = rounded - kRounder;
    const Floats r = Isa::fma(n, all(-kLn2Low), Isa::fma(n, all(-kLn2High), x));
    const Ints power = load_vector<Ints>(&rounded) << 23;
    return load_vector<Floats>(&power) *
           polynomial(r, {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1.F, 1.F});
  }

  // Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
  static Floats normal_cdf(Floats v) {
    const Floats z = (v < 0 ? -v : v) * 0.70710678F;
    const Floats t = 1 / Isa::fma(z, all(0.3275911F), all(1));
    const Floats series = polynomial(t, {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F, 0.F});
    const Floats tail = 0.5F * series * exp(-z * z);
    return v < 0 ? tail : 1 - tail;
  }

  [[gnu::always_inline]] static Floats apply(const Activation& activation, Floats v) {
    switch (activation.kind) {
      case ActivationKind::kSilu:
        return v / (1 + exp(-activation.alpha * v));
      case ActivationKind::kGelu:
        return v * normal_cdf(v);
      case ActivationKind::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2 u)
        return v / (1 + exp(-1.59576912F * v * Isa::fma(0.044715F * v, v, all(1))));
      case ActivationKind::kRelu2:
        break;
    }
    return at_least(v, 0) * at_least(v, 0);
  }

  struct WithSlope {
    Floats value;
    Floats slope;
  };

  // Of v sigmoid(u), where u is a function of v whose derivative is `u_slope`.
  static WithSlope times_sigmoid(Floats v, Floats u, Floats u_slope) {
    const Floats sigmoid = 1 / (1 + exp(-u));
    return {v * sigmoid, Isa::fma(v * sigmoid * (1 - sigmoid), u_slope, sigmoid)};
  }

  [[gnu::always_inline]] static WithSlope apply_with_slope(const Activation& activation, Floats v) {
    switch (activation.kind) {
      case ActivationKind::kSilu:
        return times_sigmoid(v, activation.alpha * v, all(activation.alpha));
      case ActivationKind::kGelu: {
        const Floats cdf = normal_cdf(v);
        return {v * cdf, Isa::fma(0.39894228F * v, exp(-0.5F * v * v), cdf)};
      }
      case ActivationKind::kGeluTanh:
        return times_sigmoid(v, 1.59576912F * v * Isa::fma(0.044715F * v, v, all(1)),
                             1.59576912F * Isa::fma(3 * 0.044715F * v, v, all(1)));
      case ActivationKind::kRelu2:
        break;
    }
    return {at_least(v, 0) * at_least(v, 0), 2 * at_least(v, 0)};
  }
};

}  // namespace
}  // namespace moiety::cpu
