// From one token's logits to its experts and their weights, on the host.
#pragma once

#include <algorithm>
#include <array>
#include <bitset>
#include <cmath>
#include <limits>
#include <span>

#include "core/builtin.hpp"

namespace moiety::reference {

inline double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

namespace selection {

// Softmax needs all the logits, so this leaves its own as they are.
inline double score_of(Scoring scoring, double logit) {
  if (scoring == Scoring::kSqrtSoftplus) return std::sqrt(logit > 40 ? logit : std::log1p(std::exp(logit)));
  return scoring == Scoring::kSigmoid ? sigmoid(logit) : logit;
}

using Removed = std::bitset<kMaxExperts>;
using Values = std::array<double, kMaxExperts>;

// Removes and returns the highest key that is left. NaN counts as lowest, and a tie goes to the lower index.
inline int take_best(std::span<const double> keys, Removed& removed) {
  int best = -1;
  double best_key = 0;
  for (int i = 0; i < std::ssize(keys); ++i) {
    const double key = std::isnan(keys[i]) ? -std::numeric_limits<double>::infinity() : keys[i];
    if ((best < 0 || key > best_key) && !removed[i]) {
      best = i;
      best_key = key;
    }
  }
  removed[best] = true;
  return best;
}

inline void softmax(std::span<double> values) {
  const double highest = *std::max_element(values.begin(), values.end());
  double sum = 0;
  for (double& value : values) sum += value = std::exp(value - highest);
  for (double& value : values) value /= sum;
}

// The experts outside the best groups.
inline Removed outside_best_groups(const RouterConfig& config, std::span<const double> keys) {
  if (config.top_groups == config.groups) return {};
  const std::size_t size = keys.size() / config.groups;
  Values group_keys;
  for (int group = 0; group < config.groups; ++group) {
    const std::span<const double> members = keys.subspan(group * size, size);
    Removed taken;
    group_keys[group] = members[take_best(members, taken)];
    if (config.group_score == GroupScore::kTopTwoSum) group_keys[group] += members[take_best(members, taken)];
  }
  Removed kept;
  for (int i = 0; i < config.top_groups; ++i) take_best(std::span(group_keys).first(config.groups), kept);
  Removed outside;
  for (std::size_t expert = 0; expert < keys.size(); ++expert) outside[expert] = !kept[expert / size];
  return outside;
}

// A softmax over the winner and those of the remaining experts that are close to it.
inline double sparse_mixer_weight(std::span<const double> logits, const Removed& removed, int winner, double jitter) {
  const double highest = logits[winner];
  double sum = 1;
  for (std::size_t i = 0; i < logits.size(); ++i) {
    const bool close = highest - logits[i] <= 2 * jitter * std::max(std::abs(logits[i]), highest);
    if (close && !removed[i]) sum += std::exp(logits[i] - highest);
  }
  return 1 / sum;
}

// Scores count as f32, and the 1e-20 is DeepSeek's: scores that underflow give weights of 0.
inline void renormalize(std::span<double> weights) {
  double sum = 0;
  for (double& weight : weights) sum += weight = static_cast<float>(weight);
  for (double& weight : weights) weight = sum == 0 ? 0 : weight / (sum + 1e-20);
}

}  // namespace selection

/// Fills row `token` of the call's `routing` and `kept_logits`. `product(expert)` is that expert's entry of W x, before
/// the cap and the bias.
template <class Product>
void select_experts(const RouterProblem& problem, Product product, const RouterCall& call, std::int64_t token) {
  const Routing& routing = call.routing;
  const Strided kept_logits(call.kept_logits);
  const RouterConfig& config = problem.config;
  const int experts = static_cast<int>(problem.weights.weight.shape[0]);
  const Strided bias(problem.weights.bias);
  const Strided selection_bias(problem.weights.selection_bias);
  const Strided expert_scale(problem.weights.expert_scale);
  std::array<selection::Values, 3> storage;
  const auto logits = std::span(storage[0]).first(experts);
  const auto scores = std::span(storage[1]).first(experts);
  const auto keys = std::span(storage[2]).first(experts);

  for (int expert = 0; expert < experts; ++expert) {
    double logit = product(expert);
    if (kept_logits) kept_logits.set_value(token, expert, static_cast<float>(logit));
    if (config.soft_cap > 0) logit = config.soft_cap * std::tanh(logit / config.soft_cap);
    if (bias) logit += bias.value(expert);
    logits[expert] = logit;
    scores[expert] = selection::score_of(config.scoring, logit);
  }
  if (config.scoring == Scoring::kSoftmax) selection::softmax(scores);

  // Logits order experts as their scores do, without the false ties of scores that saturate or underflow.
  const bool sums_scores = config.group_score == GroupScore::kTopTwoSum && config.top_groups < config.groups;
  for (int expert = 0; expert < experts; ++expert) {
    keys[expert] = selection_bias ? scores[expert] + selection_bias.value(expert)
                   : sums_scores  ? scores[expert]
                                  : logits[expert];
  }

  selection::Removed removed = selection::outside_best_groups(config, keys);
  std::array<int, kMaxTopK> winners;
  std::array<double, kMaxTopK> weight_storage;
  const auto weights = std::span(weight_storage).first(problem.top_k);
  for (int choice = 0; choice < problem.top_k; ++choice) {
    const int winner = winners[choice] = selection::take_best(keys, removed);
    Strided(routing.ids).set_index(token, choice, winner);
    weights[choice] = config.scoring == Scoring::kSparseMixer
                          ? selection::sparse_mixer_weight(logits, removed, winner, config.jitter)
                          : scores[winner];
  }
  if (config.scoring == Scoring::kTopKSoftmax) selection::softmax(weights);
  if (config.renormalize) selection::renormalize(weights);
  for (int choice = 0; choice < problem.top_k; ++choice) {
    if (expert_scale) weights[choice] *= expert_scale.value(winners[choice]);
    Strided(routing.weights).set_value(token, choice, static_cast<float>(weights[choice]));
  }
}

}  // namespace moiety::reference
