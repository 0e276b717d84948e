#include "backends/cuda/backward/products.hpp"

#include <algorithm>

#include "backends/cuda/backward/dequantize.hpp"
#include "backends/cuda/experts/grouped/launcher.hpp"
#include "backends/cuda/experts/grouped/work_sizes.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/weights/tensor_map.hpp"

namespace moiety::cuda {
namespace {

/// Training has long batches, so it takes the largest tile that the GPU has room for.
int transposed_shape(const Gpu& gpu) {
  return gpu.engine == Engine::kHopper ? kT144x256 : gpu.shared_bytes > kLeastSharedBytes ? kTP128x256 : kTP96x128;
}

int forward_shape(int transposed) {
  return transposed == kT144x256 ? k144x256 : transposed == kTP128x256 ? kP128x256 : kP96x128;
}

void leave_only_shrinks(GemmParams& gemm) {
  for (WorkCut& cut : gemm.cuts) cut.work_ids = 0;
}

WeightMaps transposed_maps(const GemmParams& gemm, int experts, int rows, DType dtype) {
  const WeightRows& weights = gemm.weights;
  // Without weights the kernel reads out of bounds, so any matrix will do.
  const TensorView any = TensorView::contiguous(gemm.shrunk, dtype, {}, {1, 1, 8});
  WeightMaps maps{};
  for (int i = 0; i < 2; ++i) {
    maps.transposed[i] = transposed_map(weights.matrices[i] == nullptr
                                            ? any
                                            : TensorView{const_cast<char*>(weights.matrices[i]),
                                                         dtype,
                                                         {},
                                                         3,
                                                         {experts, rows, gemm.features},
                                                         {weights.expert_pitch / 2, weights.row_pitch / 2, 1}});
  }
  return maps;
}

WeightRows rows_of_copy(const FrozenMatrices& frozen, const std::uint16_t* copy) {
  const auto matrix = [&](int index) {
    return index < frozen.count ? reinterpret_cast<const char*>(copy + frozen.row_pitch() * frozen.out * index)
                                : nullptr;
  };
  return {{matrix(0), matrix(1)}, 2 * frozen.expert_pitch(), static_cast<int>(2 * frozen.row_pitch())};
}

}  // namespace

BackwardProducts::BackwardProducts(const Problem& problem, const Gpu& gpu)
    : dtype_(weights_dtype(problem)),
      gpu_(gpu),
      shape_(transposed_shape(gpu)),
      transposed_(prepare_grouped_kernel(shape_, dtype_, problem.device.index)),
      forward_(prepare_grouped_kernel(forward_shape(shape_), dtype_, problem.device.index)) {}

void BackwardProducts::fit_params(ExpertsParams& params) const {
  size_work(kTileShapes[shape_], params.sets[kRouted].rows, gpu_.sms, params);
  size_stages(kTileShapes[shape_], gpu_.shared_bytes, transposed_.bytes_before_stages, params);
}

void BackwardProducts::run_transposed(ExpertsParams params, ExpertSetIndex set, Phase phase,
                                      const FrozenMatrices& weights, const BackwardLayout& layout, bool multiplies,
                                      Stream stream) const {
  GemmParams& gemm = params.sets[set].gemms[phase];
  if (!multiplies) leave_only_shrinks(gemm);
  params.first_phase = params.last_phase = phase;
  const int experts = params.sets[set].experts;
  const int per_block = params.sets[set].experts_per_block;
  const int blocks = ceil_div(experts, per_block);
  const bool copies = multiplies && weights.needs_copy();
  // The launches are of nearly equal size. Each takes the tiles of its own plan blocks.
  const std::int64_t fitting = copies ? std::ssize(layout.plain_weights) / weights.expert_pitch() : experts;
  const auto launches = static_cast<int>(fitting >= experts ? 1 : ceil_div(blocks, fitting / per_block));
  const int blocks_each = ceil_div(blocks, launches);
  const int first_of_set = set == kRouted ? params.sets[kShared].experts : 0;  // the shared expert's block comes first
  PlanBlock* const summaries = params.plan.summaries;
  gemm.weights = copies ? rows_of_copy(weights, layout.plain_weights.data()) : weights.in_place;
  for (int block = 0; block < blocks; block += blocks_each) {
    const int first_expert = block * per_block;
    const int count = std::min(blocks_each * per_block, experts - first_expert);
    if (copies) launch_dequantize({weights, first_expert, count, dtype_, layout.plain_weights.data()}, stream);
    params.transposed = {weights.out, round_up(weights.out, kTileK), first_expert};
    params.plan.summaries = summaries + first_of_set + block;
    params.plan.blocks = std::min(blocks_each, blocks - block);
    params.plan.next_work_id = layout.counters + std::ptrdiff_t{first_of_set + block} * kPhases;
    const WeightMaps maps =
        gpu_.engine == Engine::kHopper ? transposed_maps(gemm, count, weights.out, dtype_) : WeightMaps{};
    launch_grouped_kernel(transposed_, params, maps, gpu_.sms, stream);
  }
}

void BackwardProducts::run_shrinks(ExpertsParams params, Stream stream) const {
  for (ExpertSet& set : params.sets) std::ranges::for_each(set.gemms, leave_only_shrinks);
  params.first_phase = kUpPhase;
  params.last_phase = kDownPhase;
  launch_grouped_kernel(forward_, params, {}, gpu_.sms, stream);
}

}  // namespace moiety::cuda
