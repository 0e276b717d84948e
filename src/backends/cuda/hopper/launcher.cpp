#include "backends/cuda/hopper/launcher.hpp"

#include <algorithm>
#include <climits>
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

template <class Visit>
void for_each_product(Visit visit) {
  for (int bank = 0; bank < kBanks; ++bank) {
    for (int phase = 0; phase < kPhases; ++phase) visit(bank, phase);
  }
}

}  // namespace

HopperLauncher::HopperLauncher(const Problem& problem)
    : sms_(std::min(device_info(problem.device.index).sms, problem.max_sms > 0 ? problem.max_sms : INT_MAX)),
      forced_shape_(forced_tile_shape(problem)),
      kernels_(kernels_for(weights_dtype(problem), std::make_index_sequence<kTileShapes.size()>())) {
  for (const ExpertsKernel& kernel : kernels_) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel.entry), cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(kernel.shared_bytes)),
          "reserve shared memory for the experts");
  }
  const auto bind = [&](int bank, int phase, const Projection& gate, const Projection& other) {
    if (other.quantized()) packed_[bank][phase] = PackedWeights(gate, other, problem.fp8_activations);
    if (other.quantized() || !other.weight.defined()) return;
    weights_[bank][phase] = TmaWeights(gate.weight, other.weight);
    for (std::size_t shape = 0; shape < kTileShapes.size(); ++shape) {
      maps_[shape].of[bank][phase] = weights_[bank][phase].map(kTileShapes[shape].weight_rows());
    }
  };
  for (int bank = 0; bank < kBanks; ++bank) {
    const ExpertWeights& weights = weights_of(problem, bank);
    bind(bank, kUpPhase, weights.gate, weights.up);
    bind(bank, kDownPhase, {}, weights.down);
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

Records HopperLauncher::records(const TileShape& shape, int bank, int phase) const {
  Records records = packed_[bank][phase].records();
  const int slice_bytes = shape.weight_rows() / kRecordRows * records.bytes;
  records.slices_per_step = shape.record_slices;
  while (records.slices_per_step * slice_bytes > shape.weight_bytes()) records.slices_per_step /= 2;
  return records;
}

std::size_t HopperLauncher::copied_bytes() const {
  std::size_t bytes = 0;
  for_each_product(
      [&](int bank, int phase) { bytes += weights_[bank][phase].copied_bytes() + packed_[bank][phase].bytes(); });
  return bytes;
}

void HopperLauncher::refresh_copies(Stream stream) const {
  for_each_product([&](int bank, int phase) {
    weights_[bank][phase].refresh_copy(stream);
    packed_[bank][phase].repack(stream);
  });
}

void HopperLauncher::forget_quantized_sources() {
  for_each_product([&](int bank, int phase) { packed_[bank][phase].forget_source(); });
}

}  // namespace moiety::cuda
