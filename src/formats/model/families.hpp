// Model families, as rows of data. The defaults are transformers' for a key that a config leaves out.
//
// For a family without a row, a caller that has built the model can describe its experts; see stored_model.hpp.
#pragma once

#include <array>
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
  kInterval,     // moe_layer_interval, from moe_layer_start_index to moe_layer_end_index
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
  std::string_view selection_bias_key;  // switches that bias off
  std::string_view floor_key;           // gives a least divisor for renormalising, which must be negligible
  bool weight_on_input = false;
  /// The norm before the experts, where the router has a norm of its own beside it. The layer's input is the experts',
  /// so the ratio of the two norms' weights goes into the router's matrix.
  std::string_view input_norm;
  bool expert_scale = false;
};

struct FamilyShared {
  std::string_view width_key;  // empty where there is no shared expert
  int count = 0;               // n_shared_experts, which multiplies the width; 0 where the family ignores that key
  bool gated = false;          // scaled by sigmoid(shared_expert_gate x)
};

struct FamilyActivation {
  std::string_view key = "hidden_act";  // empty where the family ignores it
  std::string_view name = "silu";
  float alpha = 0;  // swiglu_alpha; 0 where the family ignores that key
  float limit = 0;  // swiglu_limit, likewise
  float up_offset = 0;
};

/// A family's own name for a key of the config, or for a tensor within the block.
struct Synonym {
  std::string_view own;
  std::string_view usual;
};

/// What a `Layer` can stand for in transformers' model.
enum class StandsFor {
  kBlock,
  kBlockThatReturnsPair,
  kNothing,  // the router needs more than the experts' input, so only the experts are replaced
};

/// The last two axes of a tensor that holds all experts.
enum class Axes { kOutIn, kInOut, kByShape };

/// The axes of that tensor as a parameter in transformers, from which PEFT takes the orientation of its factors.
/// Flagged means that the module also sets `is_transposed`, which PEFT reads from 0.19 on.
enum class Parameter { kOutIn, kInOut, kInOutFlagged };

struct FamilyFused {
  Axes axes = Axes::kOutIn;
  bool interleaved = false;  // gate and up alternate along their axis
  bool reordered = false;    // they alternate in files, and transformers sorts them into halves as it loads
  Parameter in_transformers4 = Parameter::kOutIn;
  Parameter in_transformers5 = Parameter::kOutIn;
  bool unsloth_groups = false;  // Unsloth can train it with its own code, which once grouped B's columns by expert

  bool interleaved_in_files() const { return interleaved || reordered; }
};

/// What the routed experts' modules are called, in the versions of transformers where each has its own.
enum class ExpertModules { kProj, kW123, kAlwaysStacked };

struct Family {
  std::string_view name;           // model_type, without "_text"
  std::string_view alias;          // another model_type for the same block
  std::string_view block = "mlp";  // empty where the router and the experts hang on the layer itself
  ExpertModules modules = ExpertModules::kProj;
  std::string_view width_key = "moe_intermediate_size";
  Sparse sparse = Sparse::kAll;
  std::string_view switch_key;  // if there is one, no layer has an MoE block unless it is true
  int dense_layers = 0;
  FamilyRouter router;
  FamilyShared shared;
  FamilyFused fused;
  bool gated = true;
  FamilyActivation activation;
  bool biases = false;          // on the router and the routed experts
  std::string_view bias_key;    // switches on biases of the shared expert and the latent projections
  std::string_view latent_key;  // gives the size at which the routed experts work
  std::array<Synonym, 4> keys{};
  std::array<Synonym, 2> tensors{};
  StandsFor stands_for = StandsFor::kBlock;
};

/// The usual names, within a block, of the router's tensors that are no matrices.
inline constexpr std::string_view kSelectionBias = "gate.e_score_correction_bias";
inline constexpr std::string_view kExpertScale = "gate.expert_scale";
inline constexpr std::string_view kRouterNorm = "gate.norm";
inline constexpr std::string_view kInputNorm = "gate.input_norm";
inline constexpr std::string_view kTokenTable = "gate.token_table";  // each token id's experts

std::span<const Family> families();

}  // namespace moiety::formats
