#include "moiety/inspect.hpp"

#include <set>

#include "formats/inspect/report.hpp"
#include "formats/model/stored_layer.hpp"
#include "moiety/detail/downloads.hpp"

namespace moiety {

Report inspect(const std::filesystem::path& folder, const InspectOptions& options) {
  using namespace formats;
  Folder files(folder);
  const bool is_adapter = files.has("adapter_config.json");
  if (!is_adapter && !files.has("config.json")) {
    refuse_gguf(files);
    bad_file(folder, "has neither config.json nor adapter_config.json, so it is no model and no adapter");
  }
  return is_adapter || !options.model.empty() ? adapter_report(folder, options) : model_report(files);
}

std::vector<std::string> files_for_layer(const std::filesystem::path& folder, int index) {
  using namespace formats;
  Folder source(folder);
  const ModelSpec model = read_model_spec(source);
  model.require_moe(index);
  if (!TensorFolder::is_sharded(source, kModelStem)) return {"model.safetensors"};
  const TensorFolder tensors(source, kModelStem);
  auto names = block_names(tensors, model);
  std::set<std::string> files;
  for (const std::string_view name : names[index]) files.insert(tensors.index().find(name)->second);
  return {files.begin(), files.end()};
}

void detail::check_model_config(const std::filesystem::path& folder) { formats::read_model_spec(folder); }

std::vector<std::string> detail::shards_of(const std::filesystem::path& folder, const std::string& stem) {
  formats::Folder source(folder);
  const std::set<std::string> names = formats::TensorFolder(source, stem).shard_names();
  return {names.begin(), names.end()};
}

}  // namespace moiety
