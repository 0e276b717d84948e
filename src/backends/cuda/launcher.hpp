#pragma once

#include <optional>

#include "backends/cuda/experts/grouped/tile_choice.hpp"
#include "backends/cuda/params/weight_maps.hpp"
#include "backends/cuda/weights/fp8_scales.hpp"
#include "backends/cuda/weights/packed_weights.hpp"
#include "backends/cuda/weights/plain_weights.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

Gpu gpu_of(const Problem& problem, Engine engine);

/// One engine's experts kernel in every tile shape, bound to one problem's weights.
class Launcher {
 public:
  Launcher(const Problem& problem, Engine engine);

  /// `pairs` is how many the routed experts may expect.
  const TileShape& shape_for(const Problem& problem, std::int64_t tokens, std::int64_t pairs) const;
  /// Completes a job that has its products with all that depends on the shape.
  void fit_job(const TileShape& shape, std::int64_t pairs, Job& job) const;
  void launch(const TileShape& shape, const Job& job, Stream stream) const;
  /// Whether a batch of one token may take kernels of its own, which use every SM and have no tile shape.
  bool has_lone_kernels() const { return has_lone_kernels_; }
  WeightMaps lone_maps() const;
  const Gpu& gpu() const { return gpu_; }

  bool gate_is_second(int bank) const { return plain_[bank][kUpPhase].gate_is_second(); }
  void describe_weights(int bank, int phase, Product& product) const;
  std::size_t copied_bytes() const;
  void refresh_copies(Stream stream) const;
  void forget_quantized_sources();

 private:
  Gpu gpu_;
  std::optional<int> forced_shape_;
  bool has_lone_kernels_;
  // A product has one of these.
  PlainWeights plain_[kBanks][kPhases];
  PackedWeights packed_[kBanks][kPhases];
  Fp8Scales scales_[kBanks][kPhases][2];  // of plain_, in its order
  std::array<ExpertsKernel, kTileShapes.size()> kernels_;
  CUtensorMap maps_[kBanks][kPhases][3]{};  // with boxes of 64, 128 and 256 rows
};

}  // namespace moiety::cuda
