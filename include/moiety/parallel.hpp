// How a layer spreads over several ranks.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "moiety/communicator.hpp"

namespace moiety {

/// How tokens travel to their experts. Results always return in the layer's dtype.
enum class Payload {
  kPlain,  ///< the layer's dtype
  kFp8,    ///< E4M3, with a scale for each 128 values
  kNvfp4,  ///< E2M1, with an E4M3 scale for each 16 values and a float for each token
};

/// What "standard" does with the ranks' partial sums.
enum class Reduction { kAllReduce, kReduceScatter, kNone };

/// What runs while tokens travel.
enum class Overlap {
  kNone,
  kSingleBatch,  ///< the shared expert
  kTwoBatch,     ///< also the experts of the batch's other half
};

inline constexpr int kDefaultCapacity = 128;

/// With either group, making a layer, calling it and changing its adapters are collective. Where ranks are numbered,
/// it is as expert rank * tensor ranks + tensor rank.
struct ParallelOptions {
  std::shared_ptr<Communicator> expert_group;  ///< its ranks hold different experts
  std::shared_ptr<Communicator> tensor_group;  ///< its ranks hold slices of the same experts
  /// With "standard" every rank passes the same tokens; with "all_gather", "all_to_all", "low_latency" and "auto", its
  /// own. Or a registered name.
  std::string dispatcher = "standard";
  /// The experts of each rank of `expert_group`. Several may hold the same one. By default, nearly equal runs.
  std::vector<std::vector<int>> placement;
  /// The most tokens that a rank may pass. Messages then have fixed sizes, and no call waits for the host. With 0,
  /// "low_latency" and "auto" take kDefaultCapacity. Above it, "auto" changes to "all_to_all".
  int capacity = 0;
  /// The most of those that may go to any one rank, where that is fewer; 0 for all. Messages have room for so many.
  int peer_capacity = 0;
  Payload payload = Payload::kPlain;
  Reduction reduction = Reduction::kAllReduce;
  Overlap overlap = Overlap::kSingleBatch;
  bool fully_sharded_adapters = false;  ///< over `tensor_group`; see Options::adapter_group

  bool any() const { return expert_group != nullptr || tensor_group != nullptr; }
};

}  // namespace moiety
