// What a layer computes, and with which weights.
// T is tokens, H the hidden size, I an expert's width, E experts, k experts for each token, r an adapter's rank.
#pragma once

#include <cstdint>
#include <limits>

#include "moiety/tensor.hpp"

namespace moiety {

inline constexpr int kMaxExperts = 1024;
inline constexpr int kMaxTopK = 32;
inline constexpr int kMaxAdapters = 1024;
inline constexpr int kMaxRank = 1024;

enum class ActivationKind { kSilu, kGelu, kGeluTanh, kRelu2 };

/// With a gate: f(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset). Without one: f(min(up, limit)).
struct Activation {
  ActivationKind kind = ActivationKind::kSilu;
  float alpha = 1;  ///< SiLU is v * sigmoid(alpha * v)
  float limit = std::numeric_limits<float>::infinity();
  float up_offset = 0;
};

struct Projection {
  TensorView weight;  ///< [E, out, in]
  TensorView bias;    ///< [E, out], any float type; optional
};

/// Experts of one shape and one dtype. `gate` is optional.
struct ExpertWeights {
  Projection gate;
  Projection up;
  Projection down;

  bool defined() const { return down.weight.defined(); }
  bool gated() const { return gate.weight.defined(); }
  DType dtype() const { return down.weight.dtype; }
  std::int64_t experts() const { return down.weight.shape[0]; }
  std::int64_t hidden() const { return down.weight.shape[1]; }
  std::int64_t width() const { return down.weight.shape[2]; }
};

struct ExpertsConfig {
  int top_k = 0;
  Activation activation;
  /// The routing weight scales the expert's input in place of its output.
  bool weight_on_input = false;
  /// Scales the routed experts' sum, and not the shared expert.
  float routed_scaling_factor = 1;
  /// The output is [T, k, H]: the weighted and scaled terms of the sum. It excludes a shared expert.
  bool no_combine = false;
};

enum class Scoring {
  kSoftmax,      ///< over all experts, then top-k
  kTopKSoftmax,  ///< top-k, then softmax over the chosen
  kSigmoid,
  kPlain,        ///< the logits themselves
  kSparseMixer,  ///< Phi-MoE's, at inference
};

enum class GroupScore { kMax, kTopTwoSum };

/// logits = soft_cap * tanh(W x / soft_cap) + bias. The k experts with the highest score + selection_bias win, within
/// the `top_groups` best of `groups` runs of experts; ties go to the lower id. Their weights are their scores.
struct RouterConfig {
  Scoring scoring = Scoring::kSoftmax;
  bool renormalize = false;  ///< divide the weights by their sum
  int groups = 1;
  int top_groups = 1;
  GroupScore group_score = GroupScore::kMax;
  float soft_cap = 0;    ///< 0 for none
  float jitter = 0.01F;  ///< SparseMixer's epsilon
};

/// Any float types. Only `weight` is required.
struct RouterWeights {
  TensorView weight;          ///< [E, H]
  TensorView bias;            ///< [E]
  TensorView selection_bias;  ///< [E]
  TensorView shared_gate;     ///< [1, H]: the shared expert is scaled by sigmoid(shared_gate x)
};

struct LayerConfig {
  RouterConfig router;
  ExpertsConfig experts;
};

struct LayerWeights {
  RouterWeights router;
  ExpertWeights routed;
  ExpertWeights shared;   ///< optional, with E = 1
  Projection latent_in;   ///< optional, [1, D, H]: the routed experts then work at size D in place of H
  Projection latent_out;  ///< [1, H, D]
};

}  // namespace moiety
