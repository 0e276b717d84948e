#include "backends/cuda/backward/frozen_weights.hpp"

#include <utility>

namespace moiety::cuda {
namespace {

FrozenMatrices frozen_matrices(const Projection& gate, const Projection& other, const GemmParams& gemm, bool swapped) {
  if (!other.weight.defined()) return {};
  const bool paired = gate.weight.defined();
  FrozenMatrices frozen{.count = paired ? 2 : 1,
                        .out = static_cast<int>(other.out()),
                        .in = static_cast<int>(other.in()),
                        .packed = gemm.packed};
  if (gemm.is_fp8()) {
    frozen.readers[0] = WeightReader(paired ? gate : other);
    frozen.readers[1] = WeightReader(other);
  } else {
    frozen.in_place = gemm.weights;
    if (swapped) std::swap(frozen.in_place.matrices[0], frozen.in_place.matrices[1]);
  }
  return frozen;
}

}  // namespace

FrozenWeights frozen_weights(const Problem& problem, const DeviceWeights& weights) {
  FrozenWeights frozen;
  for (int set = 0; set < kExpertSets; ++set) {
    const ExpertWeights& given = weights_of(problem, set);
    GemmParams gemm{};
    weights.describe(set, kUpPhase, gemm);
    frozen[set][kUpPhase] = frozen_matrices(given.gate, given.up, gemm, weights.gate_is_second(set));
    weights.describe(set, kDownPhase, gemm);
    frozen[set][kDownPhase] = frozen_matrices({}, given.down, gemm, false);
  }
  return frozen;
}

}  // namespace moiety::cuda
