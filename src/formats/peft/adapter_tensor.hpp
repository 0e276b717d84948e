// Trainers name and lay out the same factors in many ways. This translates each tensor to PEFT's conventions, so that
// the rest of the reader knows only those.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "formats/io/safetensors.hpp"
#include "formats/model/model_spec.hpp"

namespace moiety::formats {

/// What a trainer's name for a tensor implies.
struct Convention {
  bool transposed = false;      // the last two axes, so that A is [in, r] and B is [r, out]
  bool in_model_order = false;  // gate and up lie in B as they do in the model's own weights
  bool always_applies = false;  // the config's targets do not cover it
};

/// Its `name` stays the file's, for messages.
struct AdapterTensor : StoredTensor {
  std::string key;  // the name that PEFT would have given it
  Convention convention;
  /// Unsloth may save a fused B as [out, E, r]. Then this is r, and `shape` is [out, E r].
  std::int64_t columns_per_expert = 0;

  /// Of the matrix, or of each in a stack, as PEFT would hold it. There must be two axes or more.
  std::int64_t rows() const { return shape.rbegin()[convention.transposed ? 0 : 1]; }
  std::int64_t columns() const { return shape.rbegin()[convention.transposed ? 1 : 0]; }
  /// A view of this tensor, as PEFT would hold it.
  TensorView oriented(const TensorView& view) const;
  /// `target` is the module or parameter that it adapts. This gives that in the file's words, which a config may use.
  std::string as_written(std::string_view target) const;
};

/// Nothing for a placeholder, which adapts nothing. `rank` is the config's, and the model is optional.
std::optional<AdapterTensor> translate(const StoredTensor& tensor, std::int64_t rank, const ModelSpec* model);

/// A name or a pattern, without the parts that FSDP, activation checkpointing and torch.compile put after a dot.
std::string without_torch_wrappers(std::string_view name);

}  // namespace moiety::formats
