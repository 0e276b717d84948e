// A layer and a batch in outline. Their values follow from the seed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "support/problems.hpp"
#include "support/quantized.hpp"

namespace moiety::test {

enum class WeightLayout {
  kSeparate,
  kGateThenUp,
  kUpThenGate,
  kInterleaved,  ///< gate and up rows alternate
  kTransposed,
  kPadded,     ///< rows lie a multiple of 16 bytes apart, with NaN between them
  kUnaligned,  ///< as kPadded, at odd offsets
};

/// Of the tensors of a call.
enum class CallLayout { kContiguous, kPadded, kUnaligned, kEveryOther, kTransposed };

enum class Routes {
  kUniform,
  kSkewed,
  kSame,     ///< every token has the same experts
  kHoles,    ///< half the ids are -1
  kRepeats,  ///< a token may name an expert twice
};

enum class Factoring {
  kOwn,          ///< every target has its own factors, of the adapter's rank
  kSharedA,      ///< gate and up have one A
  kSharedOuter,  ///< gate's and up's A, and down's B, serve all experts
  kSubsets,      ///< some targets only, each with a rank of its own
  kMixed,        ///< the adapters take turns at the above
};

struct RouterScenario {
  RouterConfig config;
  DType dtype = DType::kBF16;
  bool biased = false;
  bool selection_biased = false;
};

struct Scenario {
  std::string name;
  std::uint64_t seed = 1;
  bool directed = true;  ///< its adapters are then sure to have an effect that a test can see
  std::int64_t tokens = 24;
  Sizes sizes;
  ExpertsConfig config{.top_k = 2};
  /// With one, a whole `Layer` runs, and `routes`, `expert_map` and `shared_weights` do not apply.
  std::optional<RouterScenario> router;

  std::vector<int> ranks = {16, 8, 16};  ///< one for each adapter
  Factoring factoring = Factoring::kOwn;
  bool attached = false;     ///< factors are read in place, with NaN after each row and after the last rank
  bool by_request = false;   ///< adapters are chosen by seg_indptr and req_to_lora
  bool slot_limits = false;  ///< `enabled` and `ranks` are given
  bool adapters_as_hooks = false;
  bool after_gate_up = false;
  bool after_down = false;

  Routes routes = Routes::kUniform;
  bool expert_map = false;
  bool shared_weights = false;
  bool in_place = false;
  WeightLayout weight_layout = WeightLayout::kSeparate;
  CallLayout call_layout = CallLayout::kContiguous;
  DType input_dtype = DType::kBF16;
  DType output_dtype = DType::kF32;  ///< unless in place
  DType routing_dtype = DType::kF32;
  DType id_dtype = DType::kI32;
  std::vector<Coding> codings;  ///< the projections take these in turn; all are plain without any
};

std::string describe(const Scenario& scenario);

/// Each aims at one feature, or one path of a kernel. The plainest come first.
std::vector<Scenario> directed_scenarios();
/// Every field is drawn at random.
Scenario random_scenario(std::uint64_t seed);
Scenario random_quantized_scenario(std::uint64_t seed);

}  // namespace moiety::test
