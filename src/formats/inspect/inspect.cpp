#include "moiety/inspect.hpp"

#include <set>

#include "formats/inspect/report.hpp"
#include "formats/model/stored_model.hpp"
#include "formats/peft/adapter_config.hpp"
#include "moiety/detail/checkpoint.hpp"
#include "moiety/detail/downloads.hpp"

namespace moiety {

Report inspect(const std::filesystem::path& folder, const InspectOptions& options) {
  using namespace formats;
  Folder files(folder);
  const bool is_adapter = files.has("adapter_config.json");
  if (!is_adapter && !files.has("config.json")) {
    refuse_gguf(files);
    bad_file(folder, "has neither config.json nor adapter_config.json, so it is no model and no adapter{}",
             files.hint_at({"adapter_config.json", "config.json"}));
  }
  if (!options.model.empty()) return adapter_report(folder, read_model_spec(options.model), options.layout);
  if (is_adapter) return adapter_report(folder, std::nullopt, options.layout);
  StoredModel model(folder);
  return model_report(model);
}

Report detail::inspect_against(const std::filesystem::path& folder, const Model& model, const AdapterLayout& layout,
                               const std::optional<std::string>& refusal, const std::vector<std::string>& notes) {
  return formats::adapter_report(folder, *model.spec, layout, {refusal, notes});
}

std::vector<std::string> files_for_layer(const std::filesystem::path& folder, int index) {
  using namespace formats;
  StoredModel model(folder);
  model.spec().require_moe(index);
  if (!TensorFolder::is_sharded(model.folder(), kModelStem)) return {"model.safetensors"};
  std::set<std::string> files;
  for (const BlockTensor& tensor : model.block(index)) files.insert(model.tensors().index().find(tensor.name)->second);
  return {files.begin(), files.end()};
}

std::string detail::base_model_of(const std::filesystem::path& adapter) {
  formats::Folder folder(adapter);
  const formats::AdapterConfig config(folder, {});
  const std::string* base = config.base_model();
  return base != nullptr ? *base : "";
}

std::vector<std::string> detail::shards_of(const std::filesystem::path& folder, const std::string& stem) {
  formats::Folder source(folder);
  const std::set<std::string> names = formats::TensorFolder(source, stem).shard_names();
  return {names.begin(), names.end()};
}

}  // namespace moiety
