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
  void fit_params(const TileShape& shape, std::int64_t pairs, ExpertsParams& params) const;
  void launch(const TileShape& shape, const ExpertsParams& params, Stream stream) const;
  /// Whether a batch of one token may take kernels of its own, which use every SM and have no tile shape.
  bool has_gemv_kernels() const { return has_gemv_kernels_; }
  WeightMaps gemv_maps() const;
  const Gpu& gpu() const { return gpu_; }

  bool gate_is_second(int set) const { return plain_[set][kUpPhase].gate_is_second(); }
  void describe_weights(int set, int phase, GemmParams& gemm) const;
  std::size_t copied_bytes() const;
  void refresh_copies(Stream stream) const;
  void forget_quantized_sources();

 private:
  Gpu gpu_;
  std::optional<int> forced_shape_;
  bool has_gemv_kernels_;
  // A product has one of these.
  PlainWeights plain_[kExpertSets][kPhases];
  PackedWeights packed_[kExpertSets][kPhases];
  Fp8Scales scales_[kExpertSets][kPhases][2];  // of plain_, in its order
  std::array<GroupedKernel, kTileShapes.size()> kernels_;
  CUtensorMap maps_[kExpertSets][kPhases][3]{};  // with boxes of 64, 128 and 256 rows
};

}  // namespace moiety::cuda
