#include "formats/peft/other_files.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "formats/io/limits.hpp"

namespace moiety::formats {
namespace {

// torch.save writes the pickle, which holds the names, before the tensors' bytes.
constexpr std::int64_t kPickleBytes = 16 << 20;

// Whether this is a LoRA factor in any writer's naming. An optimiser's state is not: its name goes on after the
// factor's.
bool is_any_factor(std::string_view name) {
  std::string lower = lower_case(without_adapter_name(name));
  if (lower.ends_with(".weight")) lower.resize(lower.rfind('.'));
  return std::ranges::any_of(std::array{"lora_a", "lora_b", "lora_embedding_a", "lora_embedding_b"},
                             [&](const char* end) { return lower.ends_with(end); });
}

// Trainers leave many pickles beside an adapter, some of them huge, so only those that are named like one count.
// python/moiety/_files.py downloads the same ones from a hub.
bool is_adapters_pickle(const std::string& name) {
  const std::string lower = lower_case(name);
  return contains(lower, "lora") &&
         std::ranges::any_of(std::array{".pt", ".pth", ".bin"}, [&](const char* end) { return lower.ends_with(end); });
}

// The pickle is not run. Its strings are found by their form: the opcode 'X', a length of four bytes, and the text.
std::vector<std::string> strings_in_pickle(const File& file) {
  const std::string bytes = file.read(0, kPickleBytes);
  std::vector<std::string> strings;
  for (std::size_t at = bytes.find('X'); at != bytes.npos && at + 5 < bytes.size(); at = bytes.find('X', at + 1)) {
    std::uint32_t length = 0;
    std::memcpy(&length, &bytes[at + 1], sizeof length);
    if (length > kMaxNameBytes) continue;
    strings.push_back(bytes.substr(at + 5, length));
    at += 4 + length;
  }
  return strings;
}

// None if the file cannot be read: it may be still downloading, or git-lfs may have left it out.
std::vector<std::string> factors_in(const Folder& folder, const std::string& name) {
  std::vector<std::string> names;
  if (name.ends_with(".safetensors") && header_mentions(folder, name, "lora_")) {
    names = names_in_header(File(folder, name));
  } else if (is_adapters_pickle(name)) {
    try {
      names = strings_in_pickle(File(folder, name));
    } catch (const Error&) {
      return {};
    }
  }
  std::erase_if(names, [](const std::string& key) { return !is_any_factor(key); });
  return names;
}

}  // namespace

void refuse_other_factors(const StoredAdapter& stored) {
  const TensorFolder& tensors = stored.tensors();
  for (const StoredTensor* tensor : tensors.unlisted()) {
    bad_file(*tensor->file, "tensor {} is not in the index", in_quotes(tensor->name));
  }
  const auto plain = [](std::string_view name) { return without_adapter_name(peft_name(name)); };
  std::set<std::string> known;
  for (const std::string& name : stored.folder().names()) {
    if (std::ranges::count(kFurtherTensorFiles, name) > 0 || tensors.open_shards().contains(name)) continue;
    for (const std::string& key : factors_in(stored.folder(), name)) {
      if (known.empty()) {
        for (const auto& [own, shard] : tensors.index()) known.insert(plain(own));
      }
      if (known.contains(plain(key))) continue;
      unsupported(stored.folder() / name,
                  "it is a second file of factors, and {} lacks its tensor {}; merge the two, or move it away",
                  tensors.file().filename().string(), in_quotes(key));
    }
  }
}

void note_other_pickles(const StoredAdapter& stored, Notes& notes) {
  for (const std::string& name : stored.folder().names()) {
    if (!is_adapters_pickle(name) || !factors_in(stored.folder(), name).empty()) continue;
    notes.insert(text("assumed that {} is no part of the adapter, since pickled files are not read", in_quotes(name)));
  }
}

}  // namespace moiety::formats
