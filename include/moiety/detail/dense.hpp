// Not public. The rest of a checkpoint, for the Python package to build a whole model around moiety's layers.
#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "moiety/tensor.hpp"

namespace moiety::detail {

/// The weights outside the MoE blocks, by their names in the checkpoint. Multi-token prediction is left out.
struct DenseWeights {
  std::map<std::string, std::string> files;   ///< for each plain tensor, its file, relative to the folder
  std::map<std::string, Tensor> dequantized;  ///< for each quantised module, "<module>.weight": [out, in], on the host
};

/// Reads the quantised ones, in any format that experts can have, as the float type `dtype`.
DenseWeights read_dense_weights(const std::filesystem::path& folder, DType dtype);

}  // namespace moiety::detail
