// What a layer computes, and with which weights.
// T is tokens, H the hidden size, I an expert's width, E experts, k experts for each token, r an adapter's rank.
#pragma once

#include <cstdint>
#include <limits>
#include <string_view>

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

/// What `Projection::weight` holds. Of two codes in a byte, the low half is the even input's.
enum class WeightFormat {
  kPlain,  ///< [E, out, in], any float type
  kInt4,   ///< [E, out, ceil(in / 2)] u8: unsigned codes
  kInt8,   ///< [E, out, in] u8: unsigned codes
  kFp8,    ///< [E, out, in] E4M3
  kFp4,    ///< [E, out, ceil(in / 2)] u8: E2M1 codes
};
/// "plain", "int4", "int8", "fp8" or "fp4".
std::string_view name_of(WeightFormat format);

/// W[e, n, k] = (code - zeros[e, n, g]) * scales[e, n / block_rows, g] * global_scale[e], where input k is in group
/// g = group_index[e, k], or else k / group_size. There are ceil(in / group_size) groups.
struct Quantization {
  WeightFormat format = WeightFormat::kPlain;  ///< if plain, the rest is not read
  DType dtype = DType::kBF16;                  ///< the float type of the activations and the adapters
  std::int64_t in = 0;
  std::int64_t group_size = 0;
  std::int64_t block_rows = 1;
  TensorView scales;        ///< [E, ceil(out / block_rows), groups]: f32, f16, bf16, E4M3 or E8M0
  TensorView zeros;         ///< optional, integer formats, [E, out, groups] u8; by default 8 (int4) or 128 (int8)
  TensorView group_index;   ///< optional, integer formats, [E, in] i32: act-order. The weights stay in input order
  TensorView global_scale;  ///< optional, [E] f32
};

struct Projection {
  TensorView weight;  ///< [E, out, in], or packed as `quantization` says
  TensorView bias;    ///< [E, out], any float type; optional
  Quantization quantization;

  bool quantized() const { return quantization.format != WeightFormat::kPlain; }
  DType dtype() const { return quantized() ? quantization.dtype : weight.dtype; }
  std::int64_t experts() const { return weight.shape[0]; }
  std::int64_t out() const { return weight.shape[1]; }
  std::int64_t in() const { return quantized() ? quantization.in : weight.shape[2]; }
};

/// Experts of one shape and one dtype. Each projection has its own format. `gate` is optional.
struct ExpertWeights {
  Projection gate;
  Projection up;
  Projection down;

  bool defined() const { return down.weight.defined(); }
  bool gated() const { return gate.weight.defined(); }
  bool quantized() const { return gate.quantized() || up.quantized() || down.quantized(); }
  DType dtype() const { return down.dtype(); }
  std::int64_t experts() const { return down.experts(); }
  std::int64_t hidden() const { return down.out(); }
  std::int64_t width() const { return down.in(); }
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
  kPlain,         ///< the logits themselves
  kSparseMixer,   ///< Phi-MoE's, at inference
  kSqrtSoftplus,  ///< sqrt(log(1 + exp(logit))), as in DeepSeek-V4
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
  TensorView expert_scale;    ///< [E]: multiplies an expert's routing weight, after any renormalising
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
