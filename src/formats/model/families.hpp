// Model families, as rows of data. The defaults are transformers' for a key that a config leaves out.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "moiety/config.hpp"

namespace moiety::formats {

/// Which layers have an MoE block.
enum class Sparse {
  kAll,
  kStep,         // decoder_sparse_step and mlp_only_layers
  kAfterDense,   // first_k_dense_replace
  kByMlpType,    // mlp_layer_types or first_k_dense_replace
  kInterleaved,  // moe_layers or interleave_moe_layer_step
  kListed,       // layers_block_type or hybrid_override_pattern
};

/// Whether the chosen experts' weights are divided by their sum. The last two read norm_topk_prob.
enum class Normalize { kNever, kAlways, kDefaultNo, kDefaultYes };

/// Whether n_group and topk_group limit the choice of experts.
enum class Grouping {
  kNone,
  kByMethod,  // if topk_method says so; groups rank by their best score
  kAlways,    // groups rank by the sum of their two best
};

struct FamilyRouter {
  Scoring scoring = Scoring::kSoftmax;
  int top_k = 0;  // 0 where the config must give it
  Normalize normalize = Normalize::kNever;
  Grouping grouping = Grouping::kNone;
  int groups = 1;
  int top_groups = 1;
  float scaling = 0;  // routed_scaling_factor; 0 where the family ignores that key
  bool selection_bias = false;
  bool weight_on_input = false;
};

struct FamilyShared {
  std::string_view width_key;  // empty where there is no shared expert
  int count = 0;               // n_shared_experts, which multiplies the width; 0 where the family ignores that key
  bool gated = false;          // scaled by sigmoid(shared_expert_gate x)
};

/// The last two axes of a tensor that holds all experts.
enum class Axes { kOutIn, kInOut, kByShape };

/// The axes of that tensor as a parameter in transformers, from which PEFT takes the orientation of its factors.
/// Flagged means that the module also sets `is_transposed`, which PEFT reads from 0.19 on.
enum class Parameter { kOutIn, kInOut, kInOutFlagged };

struct FamilyFused {
  Axes axes = Axes::kOutIn;
  bool interleaved = false;  // gate and up alternate along their axis
  Parameter in_transformers4 = Parameter::kOutIn;
  Parameter in_transformers5 = Parameter::kOutIn;
  bool unsloth_groups = false;  // Unsloth can train it with its own code, which once grouped B's columns by expert
};

/// What the routed experts' modules are called, in the versions of transformers where each has its own.
enum class ExpertModules { kProj, kW123, kAlwaysStacked };

struct Family {
  std::string_view name;   // model_type, without "_text"
  std::string_view alias;  // another model_type for the same block
  std::string_view block = "mlp";
  ExpertModules modules = ExpertModules::kProj;
  std::string_view width_key = "moe_intermediate_size";
  Sparse sparse = Sparse::kAll;
  int dense_layers = 0;
  FamilyRouter router;
  FamilyShared shared;
  FamilyFused fused;
  bool gated = true;
  std::string_view activation_key = "hidden_act";  // empty for gpt-oss's clamped SwiGLU, which ignores it
  std::string_view activation = "silu";
  bool biases = false;          // on the router and the routed experts
  std::string_view bias_key;    // switches on biases of the shared expert and the latent projections
  std::string_view latent_key;  // gives the size at which the routed experts work
};

std::span<const Family> families();

}  // namespace moiety::formats
