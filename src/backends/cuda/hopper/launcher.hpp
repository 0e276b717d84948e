#pragma once

#include <optional>

#include "backends/cuda/hopper/kernels.hpp"
#include "backends/cuda/hopper/weights.hpp"
#include "backends/cuda/packed/weights.hpp"
#include "backends/cuda/plan/plan.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

/// The Hopper kernel in every tile shape, bound to one problem's weights.
class HopperLauncher {
 public:
  explicit HopperLauncher(const Problem& problem);

  const TileShape& shape_for(const Problem& problem, std::int64_t tokens) const;
  void launch(const TileShape& shape, const Job& job, Stream stream) const;

  HeadStart head_start(const Job& job) const;

  bool gate_is_second(int bank) const { return weights_[bank][kUpPhase].gate_is_second(); }
  Records records(const TileShape& shape, int bank, int phase) const;
  std::size_t copied_bytes() const;
  void refresh_copies(Stream stream) const;
  void forget_quantized_sources();

 private:
  int sms_;
  std::optional<int> forced_shape_;
  // A product has one of these.
  TmaWeights weights_[kBanks][kPhases];
  PackedWeights packed_[kBanks][kPhases];
  std::array<ExpertsKernel, kTileShapes.size()> kernels_;
  std::array<WeightMaps, kTileShapes.size()> maps_{};
};

}  // namespace moiety::cuda
