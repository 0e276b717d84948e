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

template <class Visit>
void for_each_gemm(Visit visit) {
  for (int set = 0; set < kExpertSets; ++set) {
    for (int phase = 0; phase < kPhases; ++phase) visit(set, phase);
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
      has_gemv_kernels_(engine == Engine::kHopper && !forced_shape_ &&
                        gpu_.sms == device_info(problem.device.index).sms),
      kernels_(kernels_for(weights_dtype(problem), std::make_index_sequence<kTileShapes.size()>())) {
  const auto bind = [&](int set, int phase, const Projection& gate, const Projection& other) {
    if (other.quantized() && !problem.fp8_activations) {
      packed_[set][phase] = PackedWeights(gate, other);
    } else if (other.weight.defined()) {
      const PlainWeights& plain = plain_[set][phase] = PlainWeights(gate.weight, other.weight);
      if (!other.quantized()) return;
      const int gate_index = plain.gate_is_second() ? 1 : 0;
      if (gate.weight.defined()) scales_[set][phase][gate_index] = Fp8Scales(gate);
      scales_[set][phase][gate.weight.defined() ? 1 - gate_index : 0] = Fp8Scales(other);
    }
  };
  for (int set = 0; set < kExpertSets; ++set) {
    const ExpertWeights& weights = weights_of(problem, set);
    bind(set, kUpPhase, weights.gate, weights.up);
    bind(set, kDownPhase, {}, weights.down);
  }
  const auto most_shared_bytes = static_cast<int>(device_info(problem.device.index).shared_bytes_per_block);
  for (std::size_t index = 0; index < kTileShapes.size(); ++index) {
    const TileShape& shape = kTileShapes[index];
    if (!can_run(shape, problem, gpu_)) continue;
    check(cudaFuncSetAttribute(kernels_[index].entry, cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes),
          "reserve shared memory for the experts");
  }
  for_each_gemm([&](int set, int phase) {
    if (engine != Engine::kHopper || !plain_[set][phase].matrices()[0].defined()) return;
    auto& maps = maps_[set][phase];
    for (std::size_t i = 0; i < std::size(maps); ++i) maps[i] = tensor_map(plain_[set][phase], 64 << i);
  });
}

const TileShape& Launcher::shape_for(const Problem& problem, std::int64_t tokens, std::int64_t pairs) const {
  return kTileShapes[forced_shape_ ? *forced_shape_ : choose_tile_shape(problem, tokens, pairs, gpu_)];
}

void Launcher::describe_weights(int set, int phase, GemmParams& gemm) const {
  gemm.weights = plain_[set][phase].rows();
  for (int i = 0; i < 2; ++i) gemm.scales[i] = scales_[set][phase][i].table();
  gemm.packed = packed_[set][phase].packed();
}

void Launcher::fit_params(const TileShape& shape, std::int64_t pairs, ExpertsParams& params) const {
  size_work(shape, pairs, gpu_.sms, params);
  size_stages(shape, gpu_.shared_bytes, kernels_[&shape - kTileShapes.data()].bytes_before_stages, params);
}

void Launcher::launch(const TileShape& shape, const ExpertsParams& params, Stream stream) const {
  const GroupedKernel& kernel = kernels_[&shape - kTileShapes.data()];
  WeightMaps maps;
  for_each_gemm([&](int set, int phase) {
    for (int spread = 0; spread < kSpreads; ++spread) {
      const int warpgroups = params.sets[set].gemms[phase].cuts[spread].warpgroups;
      maps.of[spread][set][phase] = maps_[set][phase][warpgroups * shape.m_tiles / 2];
    }
  });
  const std::array<const void*, 2> arguments{&params, &maps};
  const std::size_t shared_bytes = kernel.bytes_before_stages + params.stages.count * params.stages.bytes;
  launch_untyped(kernel.entry, {dim3(gpu_.sms), kernel.threads, shared_bytes}, stream, arguments.data());
}

WeightMaps Launcher::gemv_maps() const {
  WeightMaps maps;
  for (auto& of_spread : maps.of) {
    for_each_gemm([&](int set, int phase) { of_spread[set][phase] = maps_[set][phase][0]; });
  }
  return maps;
}

std::size_t Launcher::copied_bytes() const {
  std::size_t bytes = 0;
  for_each_gemm([&](int set, int phase) {
    bytes += plain_[set][phase].copied_bytes() + packed_[set][phase].bytes();
    for (const Fp8Scales& scales : scales_[set][phase]) bytes += scales.bytes();
  });
  return bytes;
}

void Launcher::refresh_copies(Stream stream) const {
  for_each_gemm([&](int set, int phase) {
    plain_[set][phase].refresh_copy(stream);
    for (const Fp8Scales& scales : scales_[set][phase]) scales.refresh(stream);
    packed_[set][phase].repack(stream);
  });
}

void Launcher::forget_quantized_sources() {
  for_each_gemm([&](int set, int phase) { packed_[set][phase].forget_source(); });
}

}  // namespace moiety::cuda
