// The tensors of a folder, in one file or in shards. A shard is opened only when one of its tensors is asked for.
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/safetensors.hpp"

namespace moiety::formats {

class TensorFolder {
 public:
  /// From each tensor's name to its file, relative to the folder.
  using Index = std::map<std::string, std::string, std::less<>>;
  using Shards = std::map<std::string, SafetensorsFile, std::less<>>;

  /// Reads `stem`.safetensors, or else `stem`.safetensors.index.json. `folder` must outlive it.
  TensorFolder(Folder& folder, std::string_view stem);

  /// Whether the tensors of this folder would be found through an index file.
  static bool is_sharded(const Folder& folder, std::string_view stem);

  /// The file that lists the tensors.
  const std::filesystem::path& file() const { return file_; }
  const Index& index() const { return index_; }
  /// Relative to the folder.
  std::set<std::string> shard_names() const;
  const Shards& open_shards() const { return shards_; }
  const SafetensorsFile& shard(const std::string& name);
  /// Opens every shard that is there and whose header holds `part`, so that `unlisted` covers it.
  void open_shards_that_mention(std::string_view part);
  /// The tensors of the open shards that the index leaves out. transformers would load them all the same.
  const std::vector<const StoredTensor*>& unlisted() const { return unlisted_; }
  /// `name` is in the index.
  const StoredTensor& at(std::string_view name);

 private:
  void read_index(const File& index);

  Folder& folder_;
  std::filesystem::path file_;
  Index index_;
  Shards shards_;
  std::set<std::string> closed_shards_;
  std::vector<const StoredTensor*> unlisted_;
};

/// Whether `name` is a safetensors file whose header holds `part`, which is far quicker to tell than what it lists.
/// False if it cannot be read: a folder may hold files that are still downloading, or that git-lfs has left out.
bool header_mentions(const Folder& folder, const std::string& name, std::string_view part);

}  // namespace moiety::formats
