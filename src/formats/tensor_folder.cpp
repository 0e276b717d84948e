#include "formats/tensor_folder.hpp"

#include <algorithm>

#include "formats/json.hpp"
#include "formats/limits.hpp"

namespace moiety::formats {
namespace {

namespace fs = std::filesystem;

std::string single_name(std::string_view stem) { return text("{}.safetensors", stem); }
std::string index_name(std::string_view stem) { return text("{}.safetensors.index.json", stem); }

// By the name alone: in a hub cache every file is a link that leaves the folder.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find_first_of(std::string_view("\\\0", 2)) == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

void refuse_pickles(const fs::path& folder, std::string_view stem) {
  const std::string_view pickle_stem = stem == "model" ? "pytorch_model" : stem;
  for (const std::string_view suffix : {".bin", ".bin.index.json", ".pt"}) {
    const fs::path pickle = folder / text("{}{}", pickle_stem, suffix);
    if (!is_present(pickle)) continue;
    unsupported(pickle, "pickled PyTorch files can run code, and are never read; convert it to {}", single_name(stem));
  }
}

}  // namespace

bool TensorFolder::is_sharded(const fs::path& folder, std::string_view stem) {
  return !is_present(folder / single_name(stem)) && is_present(folder / index_name(stem));
}

TensorFolder::TensorFolder(fs::path folder, std::string_view stem) : folder_(std::move(folder)) {
  if (is_sharded(folder_, stem)) {
    file_ = folder_ / index_name(stem);
    read_index();
    return;
  }
  const std::string only_shard = single_name(stem);
  file_ = folder_ / only_shard;
  if (!is_present(file_)) refuse_pickles(folder_, stem);
  for (const auto& [name, tensor] : shard(only_shard).tensors()) index_.emplace_hint(index_.end(), name, only_shard);
}

void TensorFolder::read_index() {
  const Json root = read_json(file_);
  const auto* entries = root["weight_map"].as<Json::Object>();
  if (entries == nullptr) bad_file(file_, "it has no 'weight_map'");
  std::string_view checked = "model.safetensors";
  for (const auto& [name, entry] : *entries) {
    const auto* shard = entry.as<std::string>();
    if (shard == nullptr) bad_file(file_, "the shard of tensor {} is not a file name", in_quotes(name));
    if (std::max(name.size(), shard->size()) > kMaxNameBytes) {
      bad_file(file_, "the entry of tensor {} has a name longer than the limit of {} bytes", in_quotes(name),
               kMaxNameBytes);
    }
    if (*shard != checked && !stays_inside(*shard)) {
      bad_file(file_, "the shard {} of tensor {} is outside the folder", in_quotes(*shard), in_quotes(name));
    }
    checked = *shard;
    index_.insert_or_assign(name, *shard);
  }
}

const SafetensorsFile& TensorFolder::shard(const std::string& name) {
  return shards_.try_emplace(name, folder_ / name).first->second;
}

const StoredTensor& TensorFolder::at(std::string_view name) {
  const std::string& shard_name = index_.find(name)->second;
  if (!shards_.contains(shard_name) && !is_present(folder_ / shard_name)) {
    bad_file(folder_ / shard_name, "this shard is missing; {} puts tensor {} in it", file_.filename().string(),
             in_quotes(name));
  }
  return shard(shard_name).at(name);
}

}  // namespace moiety::formats
