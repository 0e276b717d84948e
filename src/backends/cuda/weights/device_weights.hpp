#pragma once

#include <cuda.h>

#include "backends/cuda/params/gpu.hpp"
#include "backends/cuda/weights/fp8_scales.hpp"
#include "backends/cuda/weights/packed_weights.hpp"
#include "backends/cuda/weights/plain_weights.hpp"
#include "moiety/backend.hpp"

namespace moiety::cuda {

inline const ExpertWeights& weights_of(const Problem& problem, int set) {
  return set == kRouted ? problem.routed : problem.shared;
}
inline DType weights_dtype(const Problem& problem) {
  return (problem.routed.defined() ? problem.routed : problem.shared).dtype();
}

/// A problem's weights in the forms that the kernels read. It owns every copy of them, and all paths borrow it.
class DeviceWeights {
 public:
  DeviceWeights(const Problem& problem, Engine engine);

  bool gate_is_second(int set) const { return plain_[set][kUpPhase].gate_is_second(); }
  /// Sets the GEMM's `weights`, `scales` and `packed`.
  void describe(int set, int phase, GemmParams& gemm) const;
  /// The TMA descriptor whose box has 1, 2 or 4 m-tiles. It is valid only on Hopper, for weights that are not packed.
  const CUtensorMap& map_of(int set, int phase, int m_tiles) const { return maps_[set][phase][m_tiles / 2]; }

  std::size_t copied_bytes() const;
  void refresh_copies(Stream stream) const;
  void forget_quantized_sources();
  PackedWeights& packed(int set, int phase) { return packed_[set][phase]; }
  const PackedWeights& packed(int set, int phase) const { return packed_[set][phase]; }

 private:
  // A GEMM has either plain or packed weights.
  PlainWeights plain_[kExpertSets][kPhases];
  PackedWeights packed_[kExpertSets][kPhases];
  Fp8Scales scales_[kExpertSets][kPhases][2];  // of plain_, in its order
  CUtensorMap maps_[kExpertSets][kPhases][3]{};
};

}  // namespace moiety::cuda
