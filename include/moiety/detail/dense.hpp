// Not public. What lies outside the MoE blocks, which the Python package hands to transformers and PEFT.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "moiety/tensor.hpp"

namespace moiety::detail {

/// A tensor on the host, of any dtype and any number of axes.
struct RawTensor {
  std::string dtype;  ///< as safetensors spells it
  std::vector<std::int64_t> shape;
  Tensor memory;  ///< contiguous; its own dtype and shape mean nothing
};

/// Whether the module at `path` lies in a vision tower, or in another part of a model beside its text decoder.
bool is_in_other_tower(const std::string& path);

}  // namespace moiety::detail
