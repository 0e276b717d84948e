#include "backends/cuda/weights/device_weights.hpp"

#include "backends/cuda/weights/tensor_map.hpp"

namespace moiety::cuda {
namespace {

template <class Visit>
void for_each_gemm(Visit visit) {
  for (int set = 0; set < kExpertSets; ++set) {
    for (int phase = 0; phase < kPhases; ++phase) visit(set, phase);
  }
}

}  // namespace

DeviceWeights::DeviceWeights(const Problem& problem, Engine engine) {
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
  for_each_gemm([&](int set, int phase) {
    if (engine != Engine::kHopper || !plain_[set][phase].matrices()[0].defined()) return;
    auto& maps = maps_[set][phase];
    for (std::size_t i = 0; i < std::size(maps); ++i) maps[i] = tensor_map(plain_[set][phase], 64 << i);
  });
}

void DeviceWeights::describe(int set, int phase, GemmParams& gemm) const {
  gemm.weights = plain_[set][phase].rows();
  for (int i = 0; i < 2; ++i) gemm.scales[i] = scales_[set][phase][i].table();
  gemm.packed = packed_[set][phase].packed();
}

std::size_t DeviceWeights::copied_bytes() const {
  std::size_t bytes = 0;
  for_each_gemm([&](int set, int phase) {
    bytes += plain_[set][phase].copied_bytes() + packed_[set][phase].bytes();
    for (const Fp8Scales& scales : scales_[set][phase]) bytes += scales.bytes();
  });
  return bytes;
}

void DeviceWeights::refresh_copies(Stream stream) const {
  for_each_gemm([&](int set, int phase) {
    plain_[set][phase].refresh_copy(stream);
    for (const Fp8Scales& scales : scales_[set][phase]) scales.refresh(stream);
    packed_[set][phase].repack(stream);
  });
}

void DeviceWeights::forget_quantized_sources() {
  for_each_gemm([&](int set, int phase) { packed_[set][phase].forget_source(); });
}

}  // namespace moiety::cuda
