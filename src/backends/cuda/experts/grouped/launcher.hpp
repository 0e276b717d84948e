#pragma once

#include <array>
#include <optional>

#include "backends/cuda/experts/grouped/tile_choice.hpp"
#include "backends/cuda/experts/path.hpp"
#include "backends/cuda/params/weight_maps.hpp"

namespace moiety::cuda {

/// The kernel for an entry of kTileShapes, ready to launch on the current device.
GroupedKernel prepare_grouped_kernel(int shape, DType dtype, int device);
void launch_grouped_kernel(const GroupedKernel& kernel, const ExpertsParams& params, const WeightMaps& maps, int sms,
                           Stream stream);

/// One engine's grouped kernel, in every tile shape.
class GroupedLauncher {
 public:
  explicit GroupedLauncher(const PathContext& context);

  const TileShape& shape_for(Load load) const;
  /// Completes `params` with all that depends on the shape. `pairs` is how many the routed experts may expect.
  void fit_params(const TileShape& shape, std::int64_t pairs, ExpertsParams& params) const;
  void launch(const TileShape& shape, const ExpertsParams& params, Stream stream) const;

 private:
  const GroupedKernel& kernel_of(const TileShape& shape) const { return kernels_[&shape - kTileShapes.data()]; }

  PathContext context_;
  std::optional<int> forced_shape_;
  std::array<GroupedKernel, kTileShapes.size()> kernels_{};
};

}  // namespace moiety::cuda
