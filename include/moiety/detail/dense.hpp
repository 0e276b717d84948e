// Not public. The rest of a checkpoint, for the Python package to build a whole model around moiety's layers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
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

/// The weights outside the MoE blocks, by their names in the checkpoint. Multi-token prediction is left out. Plain ones
/// are as they are stored. A quantised module, in any format that experts can have, gives "<module>.weight" as `dtype`.
/// Throws if a weight would overflow that.
std::map<std::string, RawTensor> read_dense_weights(const std::filesystem::path& folder, DType dtype, int threads);

/// Whether some family calls its MoE block this, as in "model.layers.3.mlp".
bool is_block_name(const std::string& name);
/// Whether the module at `path` lies in a vision tower, or in another part of a model beside its text decoder.
bool is_in_other_tower(const std::string& path);

}  // namespace moiety::detail
