// Not public. What lies outside the MoE blocks, which the Python package hands to transformers and PEFT.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "moiety/config.hpp"
#include "moiety/tensor.hpp"

namespace moiety::detail {

/// A tensor on the host, of any dtype and any number of axes.
struct RawTensor {
  std::string dtype;  ///< as safetensors spells it
  std::vector<std::int64_t> shape;
  Tensor memory;  ///< contiguous; its own dtype and shape mean nothing
};

/// A quantised matrix on the host.
struct PackedMatrix {
  Projection projection;        ///< [1, out, in], without a bias
  std::vector<Tensor> storage;  ///< what that reads

  /// Its values as [out, in], in the projection's dtype.
  RawTensor dequantized(int threads) const;
};

/// By their names in the checkpoint. A quantised module has "<module>.weight" among the packed.
struct DenseWeights {
  std::map<std::string, RawTensor> plain;
  std::map<std::string, PackedMatrix> packed;
};

/// Whether the module at `path` lies in a vision tower, or in another part of a model beside its text decoder.
bool is_in_other_tower(const std::string& path);

}  // namespace moiety::detail
