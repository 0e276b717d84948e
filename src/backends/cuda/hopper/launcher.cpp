#include "backends/cuda/hopper/launcher.hpp"

#include <algorithm>
#include <utility>

#include "backends/cuda/hopper/tile_choice.hpp"
#include "backends/cuda/layout.hpp"
#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {
namespace {

template <std::size_t... Shape>
std::array<ExpertsKernel, sizeof...(Shape)> kernels_for(DType dtype, std::index_sequence<Shape...> /*shapes*/) {
  return {(dtype == DType::kBF16 ? experts_kernel<DType::kBF16, Shape>() : experts_kernel<DType::kF16, Shape>())...};
}

}  // namespace

HopperLauncher::HopperLauncher(const Problem& problem)
    : sms_(device_info(problem.device.index).sms),
      forced_shape_(forced_tile_shape()),
      kernels_(kernels_for(weights_dtype(problem), std::make_index_sequence<kTileShapes.size()>())) {
  for (const ExpertsKernel& kernel : kernels_) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel.entry), cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(kernel.shared_bytes)),
          "reserve shared memory for the experts");
  }
  const auto bind = [&](int bank, int phase, const TensorView& gate, const TensorView& other) {
    if (!other.defined()) return;
    weights_[bank][phase] = TmaWeights(gate, other);
    for (std::size_t shape = 0; shape < kTileShapes.size(); ++shape) {
      maps_[shape].of[bank][phase] = weights_[bank][phase].map(kTileShapes[shape].weight_rows());
    }
  };
  for (int bank = 0; bank < kBanks; ++bank) {
    const ExpertWeights& weights = weights_of(problem, bank);
    bind(bank, kUpPhase, weights.gate.weight, weights.up.weight);
    bind(bank, kDownPhase, {}, weights.down.weight);
  }
}

const TileShape& HopperLauncher::shape_for(const Problem& problem, std::int64_t tokens) const {
  return kTileShapes[forced_shape_ ? *forced_shape_ : choose_tile_shape(problem, tokens, sms_)];
}

void HopperLauncher::launch(const TileShape& shape, const Job& job, Stream stream) const {
  const std::size_t index = &shape - kTileShapes.data();
  const ExpertsKernel& kernel = kernels_[index];
  const std::array<const void*, 2> arguments{&job, &maps_[index]};
  launch_untyped(reinterpret_cast<const void*>(kernel.entry), {dim3(sms_), kernel.threads, kernel.shared_bytes}, stream,
                 arguments.data());
}

HeadStart HopperLauncher::head_start(const Job& job) const {
  constexpr std::int64_t kBytes = 12 << 20;  // what memory delivers until the experts ask for their first weights
  const auto& [first, second] = weights_[kRouted][kUpPhase].matrices();
  if (!first.defined()) return {};
  const int matrices = second.defined() ? 2 : 1;
  const std::int64_t rows = job.banks[kRouted].rows * matrices * first.shape[1];
  return {.matrices = {static_cast<const char*>(first.data), static_cast<const char*>(second.data)},
          .matrix_count = matrices,
          .expert_pitch = first.strides[0] * 2,
          .row_pitch = first.strides[1] * 2,
          .rows = static_cast<int>(first.shape[1]),
          .row_bytes = static_cast<int>(std::min(kBytes / rows, first.shape[2] * 2) / 256 * 256)};
}

std::size_t HopperLauncher::copied_bytes() const {
  std::size_t bytes = 0;
  for (const auto& bank : weights_) {
    for (const TmaWeights& weights : bank) bytes += weights.copied_bytes();
  }
  return bytes;
}

void HopperLauncher::refresh_copies(Stream stream) const {
  for (const auto& bank : weights_) {
    for (const TmaWeights& weights : bank) weights.refresh_copy(stream);
  }
}

}  // namespace moiety::cuda
