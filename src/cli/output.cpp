#include "cli/output.hpp"

#include <set>

#include "formats/io/tensor_folder.hpp"

namespace moiety::cli {
namespace {

namespace fs = std::filesystem;

// Loading looks for these files. Creating one would change what the folder loads as, so they count even if absent.
constexpr std::string_view kLookedFor[] = {"model.safetensors",    "adapter_model.safetensors",
                                           "hf_quant_config.json", "adapter_config.json",
                                           "config.json",          "fused_expert_lora.safetensors"};

// It sees through links and other spellings of a path, even if the file does not exist yet.
bool is_same_file(const fs::path& first, const fs::path& second) {
  std::error_code ignored;
  if (fs::equivalent(first, second, ignored)) return true;
  const fs::path place = fs::weakly_canonical(fs::absolute(first, ignored), ignored);
  return !place.empty() && place == fs::weakly_canonical(fs::absolute(second, ignored), ignored);
}

bool is_earlier_output(const fs::path& path) {
  try {
    const formats::SafetensorsFile file(path);
    return file.tensors().size() == 1 && file.find("output") != nullptr;
  } catch (const Error&) {
    return false;
  }
}

// Every file of the folder, and not only those that this run reads: another layer's shard is as much a loss.
std::set<std::string> files_of(const fs::path& path, std::string_view stem) {
  formats::Folder folder(path);
  const std::vector<std::string> names = folder.names();
  std::set<std::string> files(names.begin(), names.end());
  for (const std::string_view name : kLookedFor) files.emplace(name);
  if (formats::TensorFolder::is_sharded(folder, stem)) files.merge(formats::TensorFolder(folder, stem).shard_names());
  return files;
}

}  // namespace

void refuse_output_over_input(const RunRequest& request) {
  const auto refuse_if_same = [&](const fs::path& input, std::string_view owner) {
    if (!is_same_file(request.output, input)) return;
    fail(ErrorCode::kInvalidArgument, "--output: it would overwrite {}, {}", input.string(), owner);
  };
  refuse_if_same(request.input, "which is the input");
  if (is_earlier_output(request.output)) return;
  for (const std::string& name : files_of(request.model, "model")) {
    refuse_if_same(request.model / name, "a file of the model");
  }
  for (const fs::path& adapter : request.adapters) {
    for (const std::string& name : files_of(adapter, "adapter_model")) {
      refuse_if_same(adapter / name, "a file of an adapter");
    }
  }
}

}  // namespace moiety::cli
