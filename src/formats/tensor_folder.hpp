// The tensors of a folder, in one file or in shards. A shard is opened only when one of its tensors is asked for.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "formats/safetensors.hpp"

namespace moiety::formats {

class TensorFolder {
 public:
  /// From each tensor's name to its file, relative to the folder.
  using Index = std::map<std::string, std::string, std::less<>>;
  using Shards = std::map<std::string, SafetensorsFile, std::less<>>;

  /// Reads `stem`.safetensors, or else `stem`.safetensors.index.json.
  TensorFolder(std::filesystem::path folder, std::string_view stem);

  /// Whether the tensors of this folder would be found through an index file.
  static bool is_sharded(const std::filesystem::path& folder, std::string_view stem);

  /// The file that lists the tensors.
  const std::filesystem::path& file() const { return file_; }
  const Index& index() const { return index_; }
  const Shards& open_shards() const { return shards_; }
  const SafetensorsFile& shard(const std::string& name);
  /// `name` is in the index.
  const StoredTensor& at(std::string_view name);

 private:
  void read_index();

  std::filesystem::path folder_;
  std::filesystem::path file_;
  Index index_;
  Shards shards_;
};

}  // namespace moiety::formats
