#include "formats/io/tensor_folder.hpp"

#include <algorithm>

#include "formats/io/json.hpp"
#include "formats/io/limits.hpp"

namespace moiety::formats {
namespace {

namespace fs = std::filesystem;

std::string single_name(std::string_view stem) { return text("{}.safetensors", stem); }
std::string index_name(std::string_view stem) { return text("{}.safetensors.index.json", stem); }

// An index must not name a file outside its folder. Only the name is checked, and links are not resolved, because in
// the hub's cache every file is a link that leaves the folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find_first_of(std::string_view("\\\0", 2)) == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

void refuse_pickles(const Folder& folder, std::string_view stem) {
  const std::string_view pickle_stem = stem == "model" ? "pytorch_model" : stem;
  for (const std::string_view suffix : {".bin", ".bin.index.json", ".pt"}) {
    const std::string pickle = text("{}{}", pickle_stem, suffix);
    if (!folder.has(pickle)) continue;
    unsupported(folder / pickle, "pickled PyTorch files can run code, and are never read; convert it to {}",
                single_name(stem));
  }
}

}  // namespace

bool header_mentions(const Folder& folder, const std::string& name, std::string_view part) {
  try {
    return read_header(File(folder, name)).find(part) != std::string::npos;
  } catch (const Error&) {
    return false;
  }
}

bool TensorFolder::is_sharded(const Folder& folder, std::string_view stem) {
  return !folder.has(single_name(stem)) && folder.has(index_name(stem));
}

TensorFolder::TensorFolder(Folder& folder, std::string_view stem) : folder_(folder) {
  if (is_sharded(folder_, stem)) {
    file_ = folder_ / index_name(stem);
    read_index(folder_.open(index_name(stem)));
    return;
  }
  const std::string only_shard = single_name(stem);
  file_ = folder_ / only_shard;
  if (!folder_.has(only_shard)) refuse_pickles(folder_, stem);
  const SafetensorsFile& whole = shards_.try_emplace(only_shard, folder_.open(only_shard)).first->second;
  for (const auto& [name, tensor] : whole.tensors()) index_.emplace_hint(index_.end(), name, only_shard);
}

void TensorFolder::read_index(const File& index) {
  const std::shared_ptr<const Json> root = read_json(index);
  const Json& entries = member(*root, "weight_map");
  if (!is_object(entries)) bad_file(file_, "it has no 'weight_map'");
  for (const auto& [name, entry] : members_of(entries)) {
    const auto* shard = string_of(entry);
    if (shard == nullptr) bad_file(file_, "the shard of tensor {} is not a file name", in_quotes(name));
    if (std::max(name.size(), shard->size()) > kMaxNameBytes) {
      bad_file(file_, "the entry of tensor {} has a name longer than the limit of {} bytes", in_quotes(name),
               kMaxNameBytes);
    }
    if (closed_shards_.insert(*shard).second && !stays_inside(*shard)) {
      bad_file(file_, "the shard {} of tensor {} is outside the folder", in_quotes(*shard), in_quotes(name));
    }
    index_.insert_or_assign(std::string(name), *shard);
  }
}

const SafetensorsFile& TensorFolder::shard(const std::string& name) {
  if (const auto open = shards_.find(name); open != shards_.end()) return open->second;
  const SafetensorsFile& opened = shards_.try_emplace(name, folder_.open(name)).first->second;
  closed_shards_.erase(name);
  for (const auto& [key, tensor] : opened.tensors()) {
    if (!index_.contains(key)) unlisted_.push_back(&tensor);
  }
  return opened;
}

std::set<std::string> TensorFolder::shard_names() const {
  std::set<std::string> names = closed_shards_;
  for (const auto& [name, shard] : shards_) names.insert(name);
  return names;
}

void TensorFolder::open_shards_that_mention(std::string_view part) {
  for (const std::string& name : std::set(closed_shards_)) {
    if (header_mentions(folder_, name, part)) shard(name);
  }
}

const StoredTensor& TensorFolder::at(std::string_view name) {
  const std::string& shard_name = index_.find(name)->second;
  if (!shards_.contains(shard_name) && !folder_.has(shard_name)) {
    bad_file(folder_ / shard_name, "this shard is missing; {} puts tensor {} in it", file_.filename().string(),
             in_quotes(name));
  }
  return shard(shard_name).at(name);
}

}  // namespace moiety::formats
