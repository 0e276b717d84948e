#include "backends/cuda/experts/grouped/launcher.hpp"

#include <utility>

#include "backends/cuda/experts/grouped/work_sizes.hpp"
#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {
namespace {

template <int Shape>
GroupedKernel kernel_for(DType dtype) {
  if constexpr (kTileShapes[Shape].engine == Engine::kHopper && !is_built_for(9, 0)) {
    return {};
  } else {
    return dtype == DType::kBF16 ? grouped_kernel<DType::kBF16, Shape>() : grouped_kernel<DType::kF16, Shape>();
  }
}

template <std::size_t... Shape>
std::array<GroupedKernel, sizeof...(Shape)> kernels_for(DType dtype, std::index_sequence<Shape...> /*shapes*/) {
  return {kernel_for<Shape>(dtype)...};
}

}  // namespace

GroupedKernel prepare_grouped_kernel(int shape, DType dtype, int device) {
  const GroupedKernel kernel = kernels_for(dtype, std::make_index_sequence<kTileShapes.size()>())[shape];
  const auto most_shared_bytes = static_cast<int>(device_info(device).shared_bytes_per_block);
  check(cudaFuncSetAttribute(kernel.entry, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes),
        "reserve shared memory for the experts");
  return kernel;
}

void launch_grouped_kernel(const GroupedKernel& kernel, const ExpertsParams& params, const WeightMaps& maps, int sms,
                           Stream stream) {
  const std::array<const void*, 2> arguments{&params, &maps};
  const std::size_t shared_bytes = kernel.bytes_before_stages + params.stages.count * params.stages.bytes;
  launch_untyped(kernel.entry, {dim3(sms), kernel.threads, shared_bytes}, stream, arguments.data());
}

GroupedLauncher::GroupedLauncher(const PathContext& context)
    : context_(context), forced_shape_(forced_tile_shape(context.problem, context.gpu)) {
  for (int index = 0; index < std::ssize(kTileShapes); ++index) {
    if (!can_run(kTileShapes[index], context.problem, context.gpu)) continue;
    kernels_[index] = prepare_grouped_kernel(index, weights_dtype(context.problem), context.problem.device.index);
  }
}

const TileShape& GroupedLauncher::shape_for(Load load) const {
  return kTileShapes[forced_shape_ ? *forced_shape_
                                   : choose_tile_shape(context_.problem, load.most_rows, load.pairs, context_.gpu)];
}

void GroupedLauncher::fit_params(const TileShape& shape, std::int64_t pairs, ExpertsParams& params) const {
  size_work(shape, pairs, context_.gpu.sms, params);
  size_stages(shape, context_.gpu.shared_bytes, kernel_of(shape).bytes_before_stages, params);
}

void GroupedLauncher::launch(const TileShape& shape, const ExpertsParams& params, Stream stream) const {
  WeightMaps maps;
  for (int spread = 0; spread < kSpreads; ++spread) {
    for (int set = 0; set < kExpertSets; ++set) {
      for (int phase = 0; phase < kPhases; ++phase) {
        const int warpgroups = params.sets[set].gemms[phase].cuts[spread].warpgroups;
        maps.of[spread][set][phase] = context_.weights.map_of(set, phase, warpgroups * shape.m_tiles);
      }
    }
  }
  launch_grouped_kernel(kernel_of(shape), params, maps, context_.gpu.sms, stream);
}

}  // namespace moiety::cuda
