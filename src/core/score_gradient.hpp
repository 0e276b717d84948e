// The backward of a router between its products and its weights, for host and device code.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/strided.hpp"
#include "moiety/config.hpp"

namespace moiety {

/// Each of its three results is optional. A team of threads works on a token: `Team` has the type `Real`, the `first`
/// expert of this thread and the `kStep` to its next, and a `sum` and a `max` over the team.
struct ScoreGradient {
  RouterConfig config;
  std::int64_t tokens = 0;
  int experts = 0;
  int top_k = 0;
  Strided products;  // [T, E]: W x and its adapter, before the cap and the bias
  Strided bias;
  Strided expert_scale;

  Strided logits;  // [T, E], to fill

  Strided ids;                // [T, k], as the router chose them
  Strided weights_gradient;   // [T, k]
  Strided logits_gradient;    // optional, [T, E]: what reaches the logits from elsewhere
  Strided products_gradient;  // [T, E], to fill

  Strided shared_weights;   // [T]
  Strided shared_gradient;  // [T], in place: from that of `shared_weights` to that of the shared gate's logit

  template <class Team>
  MOIETY_HOST_DEVICE void write(std::int64_t token, const Team& team) const {
    using Real = typename Team::Real;
    for (int expert = team.first; logits && expert < experts; expert += Team::kStep) {
      logits.set_value(token, expert, static_cast<float>(logit<Real>(token, expert)));
    }
    if (products_gradient) differentiate(token, team);
    if (shared_gradient && team.first == 0) {
      const float weight = shared_weights.value(token);
      shared_gradient.set_value(token, 0, shared_gradient.value(token) * weight * (1 - weight));
    }
  }

 private:
  // One token's chosen experts. Every thread of the team has all of them.
  template <class Real>
  struct Chosen {
    int ids[kMaxTopK];
    Real logits[kMaxTopK];
    Real scores[kMaxTopK];
    Real gradients[kMaxTopK];  // of the scores
    Real highest = 0;          // a softmax is exp(logit - highest) / sum
    Real sum = 0;
  };

  template <class Real>
  MOIETY_HOST_DEVICE static Real sigmoid(Real value) {
    return 1 / (1 + std::exp(-value));
  }

  template <class Real>
  MOIETY_HOST_DEVICE Real logit(std::int64_t token, int expert) const {
    Real value = products.value(token, expert);
    if (config.soft_cap > 0) value = config.soft_cap * std::tanh(value / config.soft_cap);
    return bias ? value + bias.value(expert) : value;
  }

  // Whether an expert competes with a choice in SparseMixer's softmax: it is close to it, and not chosen so far.
  template <class Real>
  MOIETY_HOST_DEVICE bool competes(const Chosen<Real>& chosen, int choice, int expert, Real value) const {
    for (int earlier = 0; earlier <= choice; ++earlier) {
      if (chosen.ids[earlier] == expert) return false;
    }
    const Real winner = chosen.logits[choice];
    return winner - value <= 2 * config.jitter * std::fmax(std::fabs(value), winner);
  }

  template <class Team, class Real>
  MOIETY_HOST_DEVICE void prepare_softmax(std::int64_t token, const Team& team, Chosen<Real>& chosen) const {
    const bool over_all = config.scoring == Scoring::kSoftmax;
    const int count = over_all ? experts : top_k;
    const auto value = [&](int index) { return over_all ? logit<Real>(token, index) : chosen.logits[index]; };
    Real highest = -INFINITY;
    for (int index = team.first; index < count; index += Team::kStep) highest = std::fmax(highest, value(index));
    chosen.highest = team.max(highest);
    Real sum = 0;
    for (int index = team.first; index < count; index += Team::kStep) sum += std::exp(value(index) - chosen.highest);
    chosen.sum = team.sum(sum);
  }

  template <class Team, class Real>
  MOIETY_HOST_DEVICE Real score(std::int64_t token, const Team& team, const Chosen<Real>& chosen, int choice) const {
    const Real own = chosen.logits[choice];
    if (is_softmax()) return std::exp(own - chosen.highest) / chosen.sum;
    if (config.scoring == Scoring::kSigmoid) return sigmoid(own);
    if (config.scoring == Scoring::kSqrtSoftplus) return std::sqrt(own > 40 ? own : std::log1p(std::exp(own)));
    if (config.scoring == Scoring::kPlain) return own;
    Real others = 0;
    for (int expert = team.first; expert < experts; expert += Team::kStep) {
      const Real value = logit<Real>(token, expert);
      if (competes(chosen, choice, expert, value)) others += std::exp(value - own);
    }
    return 1 / (1 + team.sum(others));
  }

  // Back through the experts' scales and the renormalising.
  template <class Real>
  MOIETY_HOST_DEVICE void find_score_gradients(std::int64_t token, Chosen<Real>& chosen) const {
    Real sum = 0;
    Real weighted = 0;
    for (int choice = 0; choice < top_k; ++choice) {
      chosen.gradients[choice] = weights_gradient.value(token, choice);
      if (expert_scale) chosen.gradients[choice] *= expert_scale.value(chosen.ids[choice]);
      sum += chosen.scores[choice];
      weighted += chosen.gradients[choice] * chosen.scores[choice];
    }
    // As in the forward, scores that underflow in f32 give weights of 0, which are constants.
    const Real inverse = static_cast<float>(sum) == 0 ? 0 : 1 / (sum + static_cast<Real>(1e-20));
    for (int choice = 0; config.renormalize && choice < top_k; ++choice) {
      chosen.gradients[choice] = (chosen.gradients[choice] - weighted * inverse) * inverse;
    }
  }

  // The derivative of a choice's score by an expert's logit. A softmax leaves out the term of its denominator.
  template <class Real>
  MOIETY_HOST_DEVICE Real slope(const Chosen<Real>& chosen, int choice, int expert, Real value) const {
    const Real score = chosen.scores[choice];
    if (chosen.ids[choice] != expert) {
      const bool competitor = config.scoring == Scoring::kSparseMixer && competes(chosen, choice, expert, value);
      return competitor ? -score * score * std::exp(value - chosen.logits[choice]) : 0;
    }
    if (is_softmax()) return score;
    if (config.scoring == Scoring::kSigmoid) return score * sigmoid(-value);
    if (config.scoring == Scoring::kSqrtSoftplus) return score == 0 ? 0 : sigmoid(value) / (2 * score);
    return config.scoring == Scoring::kPlain ? 1 : score * (1 - score);
  }

  template <class Team>
  MOIETY_HOST_DEVICE void differentiate(std::int64_t token, const Team& team) const {
    using Real = typename Team::Real;
    Chosen<Real> chosen;
    for (int choice = 0; choice < top_k; ++choice) {
      chosen.ids[choice] = static_cast<int>(ids.index(token, choice));
      chosen.logits[choice] = logit<Real>(token, chosen.ids[choice]);
    }
    if (is_softmax()) prepare_softmax(token, team, chosen);
    for (int choice = 0; choice < top_k; ++choice) chosen.scores[choice] = score(token, team, chosen, choice);
    find_score_gradients(token, chosen);
    Real weighted = 0;
    for (int choice = 0; choice < top_k; ++choice) weighted += chosen.gradients[choice] * chosen.scores[choice];

    for (int expert = team.first; expert < experts; expert += Team::kStep) {
      const Real value = logit<Real>(token, expert);
      Real gradient = logits_gradient ? logits_gradient.value(token, expert) : 0;
      bool in_softmax = config.scoring == Scoring::kSoftmax;
      for (int choice = 0; choice < top_k; ++choice) {
        gradient += chosen.gradients[choice] * slope(chosen, choice, expert, value);
        in_softmax = in_softmax || (is_softmax() && chosen.ids[choice] == expert);
      }
      if (in_softmax) gradient -= weighted * std::exp(value - chosen.highest) / chosen.sum;
      if (config.soft_cap > 0) {
        const Real capped = std::tanh(static_cast<Real>(products.value(token, expert)) / config.soft_cap);
        gradient *= 1 - capped * capped;
      }
      products_gradient.set_value(token, expert, static_cast<float>(gradient));
    }
  }

  MOIETY_HOST_DEVICE bool is_softmax() const {
    return config.scoring == Scoring::kSoftmax || config.scoring == Scoring::kTopKSoftmax;
  }
};

/// The team of the host: one thread, in double precision.
struct LoneThread {
  using Real = double;
  static constexpr int kStep = 1;
  int first = 0;

  static double sum(double value) { return value; }
  static double max(double value) { return value; }
};

/// For at least one token.
void run_on_gpu(const ScoreGradient& work, Device device, Stream stream);

}  // namespace moiety
