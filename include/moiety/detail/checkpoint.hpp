// Not public. One version of a checkpoint's files, for the Python package to build a whole model from.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "moiety/detail/dense.hpp"
#include "moiety/detail/description.hpp"
#include "moiety/inspect.hpp"
#include "moiety/layer.hpp"

namespace moiety {
namespace formats {
class StoredModel;
struct ModelSpec;
}  // namespace formats

namespace detail {

/// What an adapter must fit. It holds no file open.
struct Model {
  std::shared_ptr<const formats::ModelSpec> spec;

  const std::vector<int>& moe_layers() const;
  int experts() const;
};

/// transformers' module for an MoE block, which a `Layer` can replace.
struct BlockModule {
  std::string name;  ///< in the checkpoint; transformers may call it "mlp"
  bool returns_pair = false;
};

/// Each file is opened and parsed once, and a read throws if they have been written to since. One thread may use it at
/// a time.
class Checkpoint {
 public:
  /// Throws if the config shows that no layer could be loaded. The weights need not be there yet.
  explicit Checkpoint(const std::filesystem::path& folder);

  /// The contents of a JSON file of the folder, as this library reads it. Nothing if there is no such file.
  std::optional<std::string> json(const std::string& name);
  /// Whether the family has a row, by which `Layer::load` and `inspect` read it.
  bool has_row() const;
  /// Nothing if only the experts can be replaced. They must then be described, before any of the steps below.
  std::optional<BlockModule> block_module() const;
  std::vector<std::string> tensor_names();
  /// A model with several sets of experts is described once for each, and each set is loaded before the next.
  void describe(ExpertsDescription description);

  Model model();
  /// For each MoE layer, the size of its tensors in the files. It opens every shard.
  std::map<int, std::int64_t> block_bytes();
  Layer load_layer(int index, const LoadOptions& options);
  /// Of a family that was described. They own their weights.
  Experts load_experts(int index, const ExpertsConfig& config, const LoadOptions& options);
  /// The weights outside the blocks, without multi-token prediction. Plain ones are as they are stored. Quantised ones,
  /// in any format that experts can have, are for activations of `dtype`. Throws if a weight would overflow that.
  DenseWeights read_dense(DType dtype, int threads);

 private:
  std::shared_ptr<formats::StoredModel> stored_;
};

/// As `moiety::inspect` of an adapter, with a model that has been read. The report also gives what the caller has
/// found: a refusal, unless it has one of its own, and notes.
Report inspect_against(const std::filesystem::path& folder, const Model& model, const AdapterLayout& layout,
                       const std::optional<std::string>& refusal, const std::vector<std::string>& notes);

}  // namespace detail
}  // namespace moiety
