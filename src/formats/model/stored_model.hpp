// One version of a checkpoint's files, with its tensors sorted into layers.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <vector>

#include "formats/io/tensor_folder.hpp"
#include "formats/model/model_spec.hpp"

namespace moiety::formats {

inline constexpr std::string_view kModelStem = "model";

/// A tensor of an MoE block.
struct BlockTensor {
  std::string_view name;  // in the files
  std::string_view role;  // its usual name within the block, such as "experts.0.up_proj.weight"
};

/// The files stay open, so all that is read from it sees the same save, and each is parsed once. Nothing is read before
/// it is asked for. One thread may use it at a time.
class StoredModel {
 public:
  explicit StoredModel(const std::filesystem::path& folder);

  Folder& folder() { return folder_; }
  const Json& config() const { return *config_; }
  /// Null for a family without a row.
  const Family* row() const { return find_family(*config_, folder_ / "config.json"); }
  /// Takes the place of a row, or of the description before it. The blocks are then the routed experts alone.
  void describe(detail::ExpertsDescription description);

  const ModelSpec& spec();
  TensorFolder& tensors();
  /// It opens no shard.
  std::span<const BlockTensor> block(int layer);
  /// Whether a tensor lies in a block, by the row or by any description so far.
  bool is_in_block(std::string_view name);

 private:
  void sort_into_blocks();

  Folder folder_;
  std::shared_ptr<const Json> config_;
  std::optional<ModelSpec> spec_;
  std::optional<TensorFolder> tensors_;
  detail::ExpertsDescription::Tensors described_;
  std::set<std::string_view> ever_described_;
  std::optional<std::map<int, std::vector<BlockTensor>>> blocks_;
};

}  // namespace moiety::formats
