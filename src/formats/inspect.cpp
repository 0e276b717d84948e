#include "moiety/inspect.hpp"

#include <set>

#include "formats/report.hpp"
#include "formats/stored_layer.hpp"

namespace moiety {

Report inspect(const std::filesystem::path& folder, const InspectOptions& options) {
  using namespace formats;
  require_folder(folder);
  const bool is_adapter = is_present(folder / "adapter_config.json");
  if (!is_adapter && !is_present(folder / "config.json")) {
    bad_file(folder, "has neither config.json nor adapter_config.json, so it is no model and no adapter");
  }
  const Json report = is_adapter || !options.model.empty() ? adapter_report(folder, options) : model_report(folder);
  return {report.dump(2) + "\n", report_text(report)};
}

std::vector<std::string> files_for_layer(const std::filesystem::path& folder, int index) {
  using namespace formats;
  const ModelSpec model = read_model_spec(folder);
  model.require_moe(index);
  if (!TensorFolder::is_sharded(folder, kModelStem)) return {"model.safetensors"};
  const TensorFolder tensors(folder, kModelStem);
  auto names = block_names(tensors, model);
  std::set<std::string> files;
  for (const std::string_view name : names[index]) files.insert(tensors.index().find(name)->second);
  return {files.begin(), files.end()};
}

}  // namespace moiety
