#include "backends/cuda/launcher.hpp"

#include <algorithm>
#include <climits>
#include <utility>

#include "backends/cuda/experts/grouped/work_sizes.hpp"
#include "backends/cuda/layout.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/weights/tensor_map.hpp"

namespace moiety::cuda {
namespace {

template <int Shape>
ExpertsKernel kernel_for(DType dtype) {
  if constexpr (kTileShapes[Shape].engine == Engine::kHopper && !is_built_for(9, 0)) {
    return {};
  } else {
    return dtype == DType::kBF16 ? experts_kernel<DType::kBF16, Shape>() : experts_kernel<DType::kF16, Shape>();
  }
}

template <std::size_t... Shape>
std::array<ExpertsKernel, sizeof...(Shape)> kernels_for(DType dtype, std::index_sequence<Shape...> /*shapes*/) {
  return {kernel_for<Shape>(dtype)...};
}

template <class Visit>
void for_each_product(Visit visit) {
  for (int bank = 0; bank < kBanks; ++bank) {
    for (int phase = 0; phase < kPhases; ++phase) visit(bank, phase);
  }
}

}  // namespace

Gpu gpu_of(const Problem& problem, Engine engine) {
  const DeviceInfo& info = device_info(problem.device.index);
  return {engine, std::min(info.sms, problem.max_sms > 0 ? problem.max_sms : INT_MAX),
          usable_shared_bytes(static_cast<int>(info.shared_bytes_per_block), engine)};
}

Launcher::Launcher(const Problem& problem, Engine engine)
    : gpu_(gpu_of(problem, engine)),
      forced_shape_(forced_tile_shape(problem, gpu_)),
      has_lone_kernels_(engine == Engine::kHopper && !forced_shape_ &&
                        gpu_.sms == device_info(problem.device.index).sms),
      kernels_(kernels_for(weights_dtype(problem), std::make_index_sequence<kTileShapes.size()>())) {
  const auto bind = [&](int bank, int phase, const Projection& gate, const Projection& other) {
    if (other.quantized() && !problem.fp8_activations) {
      packed_[bank][phase] = PackedWeights(gate, other);
    } else if (other.weight.defined()) {
      const PlainWeights& plain = plain_[bank][phase] = PlainWeights(gate.weight, other.weight);
      if (!other.quantized()) return;
      const int gate_index = plain.gate_is_second() ? 1 : 0;
      if (gate.weight.defined()) scales_[bank][phase][gate_index] = Fp8Scales(gate);
      scales_[bank][phase][gate.weight.defined() ? 1 - gate_index : 0] = Fp8Scales(other);
    }
  };
  for (int bank = 0; bank < kBanks; ++bank) {
    const ExpertWeights& weights = weights_of(problem, bank);
    bind(bank, kUpPhase, weights.gate, weights.up);
    bind(bank, kDownPhase, {}, weights.down);
  }
  const auto most_shared_bytes = static_cast<int>(device_info(problem.device.index).shared_bytes_per_block);
  for (std::size_t index = 0; index < kTileShapes.size(); ++index) {
    const TileShape& shape = kTileShapes[index];
    if (!can_run(shape, problem, gpu_)) continue;
    check(cudaFuncSetAttribute(kernels_[index].entry, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes),
          "reserve shared memory for the experts");
  }
  for_each_product([&](int bank, int phase) {
    if (engine != Engine::kHopper || !plain_[bank][phase].matrices()[0].defined()) return;
    auto& maps = maps_[bank][phase];
    for (std::size_t i = 0; i < std::size(maps); ++i) maps[i] = tensor_map(plain_[bank][phase], 64 << i);
  });
}

const TileShape& Launcher::shape_for(const Problem& problem, std::int64_t tokens, std::int64_t pairs) const {
  return kTileShapes[forced_shape_ ? *forced_shape_ : choose_tile_shape(problem, tokens, pairs, gpu_)];
}

void Launcher::describe_weights(int bank, int phase, Product& product) const {
  product.weights = plain_[bank][phase].rows();
  for (int i = 0; i < 2; ++i) product.scales[i] = scales_[bank][phase][i].table();
  product.records = packed_[bank][phase].records();
}

void Launcher::fit_job(const TileShape& shape, std::int64_t pairs, Job& job) const {
  size_tickets(shape, pairs, gpu_.sms, job);
  size_stages(shape, gpu_.shared_bytes, kernels_[&shape - kTileShapes.data()].bytes_before_stages, job);
}

void Launcher::launch(const TileShape& shape, const Job& job, Stream stream) const {
  const ExpertsKernel& kernel = kernels_[&shape - kTileShapes.data()];
  WeightMaps maps;
  for_each_product([&](int bank, int phase) {
    for (int spread = 0; spread < kSpreads; ++spread) {
      const int groups = job.banks[bank].products[phase].cuts[spread].groups;
      maps.of[spread][bank][phase] = maps_[bank][phase][groups * shape.blocks / 2];
    }
  });
  const std::array<const void*, 2> arguments{&job, &maps};
  const std::size_t shared_bytes = kernel.bytes_before_stages + job.stages.count * job.stages.bytes;
  launch_untyped(kernel.entry, {dim3(gpu_.sms), kernel.threads, shared_bytes}, stream, arguments.data());
}

WeightMaps Launcher::lone_maps() const {
  WeightMaps maps;
  for (auto& of_spread : maps.of) {
    for_each_product([&](int bank, int phase) { of_spread[bank][phase] = maps_[bank][phase][0]; });
  }
  return maps;
}

std::size_t Launcher::copied_bytes() const {
  std::size_t bytes = 0;
  for_each_product([&](int bank, int phase) {
    bytes += plain_[bank][phase].copied_bytes() + packed_[bank][phase].bytes();
    for (const Fp8Scales& scales : scales_[bank][phase]) bytes += scales.bytes();
  });
  return bytes;
}

void Launcher::refresh_copies(Stream stream) const {
  for_each_product([&](int bank, int phase) {
    plain_[bank][phase].refresh_copy(stream);
    for (const Fp8Scales& scales : scales_[bank][phase]) scales.refresh(stream);
    packed_[bank][phase].repack(stream);
  });
}

void Launcher::forget_quantized_sources() {
  for_each_product([&](int bank, int phase) { packed_[bank][phase].forget_source(); });
}

}  // namespace moiety::cuda
