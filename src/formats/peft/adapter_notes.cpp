#include "formats/peft/adapter_notes.hpp"

#include <algorithm>
#include <array>

#include "formats/peft/other_files.hpp"
#include "formats/peft/writer.hpp"

namespace moiety::formats {
namespace {

namespace fs = std::filesystem;

// Words that a model's name gains when it is quantised or converted. An adapter fits all of those builds.
constexpr std::string_view kBuildWords[] = {"awq",   "gptq", "bnb",   "unsloth", "4bit",    "8bit",      "int4",
                                            "int8",  "fp4",  "fp8",   "nvfp4",   "mxfp4",   "bf16",      "fp16",
                                            "w4a16", "w8a8", "w8a16", "hf",      "dynamic", "quantized", "block"};

struct ModelName {
  std::vector<std::string> words;
  bool is_on_hub = false;  // so it is a model's name, where a local folder may be called anything
};

// The words qwen3, 30b and a3b for "Qwen/Qwen3-30B-A3B-FP8", for a folder of that name, and for its place in the hub's
// cache.
ModelName model_name(const fs::path& path) {
  bool is_on_hub = path.is_relative() && std::ranges::distance(path) == 2 && !path.string().starts_with('.');
  std::string name;
  for (const fs::path& part : path.lexically_normal()) {
    if (!part.empty()) name = lower_case(part.string());
    if (!name.starts_with("models--")) continue;
    name.erase(0, name.rfind("--"));
    is_on_hub = true;
    break;
  }
  // A relative path such as "models/base" has the form of a hub name, but lacks a version or a size.
  ModelName result{.is_on_hub = is_on_hub && name.find_first_of("0123456789") != name.npos};
  for (std::size_t begin = 0, end = 0; begin < name.size(); begin = end + 1) {
    end = std::min(name.find_first_of("-_. ", begin), name.size());
    std::string word = name.substr(begin, end - begin);
    if (!word.empty() && std::ranges::count(kBuildWords, word) == 0) result.words.push_back(std::move(word));
  }
  return result;
}

// Nothing if one of the names may be no model's, as that of a folder "base". Two names are taken for models' if both
// are on the hub, or if one holds the other's first word. What stands before that word is an owner, as in the folder
// "Qwen_Qwen3-30B-A3B".
std::optional<bool> is_same_model(const ModelName& first, const ModelName& second) {
  if (first.words == second.words) return true;
  if (first.is_on_hub && second.is_on_hub) return false;
  if (std::min(first.words.size(), second.words.size()) < 2) return std::nullopt;
  std::optional<bool> same;
  for (const auto& [name, other] : {std::pair(&first.words, &second.words), {&second.words, &first.words}}) {
    // Clang 14, which may build the fuzz targets, cannot compile the ranges form.
    const auto tail = std::find_end(other->begin(), other->end(), name->begin(), name->begin() + 1);
    if (tail == other->end()) continue;
    same = same.value_or(false) || std::equal(tail, other->end(), name->begin(), name->end());
  }
  return same;
}

void note_other_base(const AdapterConfig& config, const ModelSpec& model, Notes& notes) {
  const auto* base = config.base_model();
  if (base == nullptr) return;
  std::set<std::optional<bool>> verdicts;
  for (const fs::path& name : model.names) verdicts.insert(is_same_model(model_name(name), model_name(*base)));
  if (verdicts.contains(true) || !verdicts.contains(false)) return;
  notes.insert(text("assumed that it is for the checkpoint in {}, though it names the base model {}",
                    model.file.parent_path().string(), in_quotes(*base)));
}

// Where the file's names put the layers.
std::string_view layers_path(const StoredAdapter& stored) {
  for (const AdapterTensor* tensor : stored.blocks().empty() ? stored.outside() : stored.blocks().begin()->second) {
    if (const std::optional<LayerName> place = in_decoder(peft_name(tensor->key))) return place->path;
  }
  return "model.layers";
}

// What to look for in a layer that has no tensors: the modules that other layers have.
std::set<std::string> usual_modules(const StoredAdapter& stored) {
  std::set<std::string> modules;
  bool routed = false;
  for (const auto& [layer, tensors] : stored.blocks()) {
    for (const AdapterTensor* tensor : tensors) {
      const std::optional<FactorName> factor = as_factor(tensor->key);
      const std::optional<LayerName> place = factor ? in_decoder(factor->path) : std::nullopt;
      const std::optional<ModuleName> parsed = place ? parse_module(place->rest) : std::nullopt;
      if (parsed && !parsed->module.is_routed() && parsed->leaf.empty()) {
        modules.emplace(place->rest);
      } else {
        routed = true;
      }
    }
  }
  if (routed) modules.insert({"experts.0.gate_up_proj", "experts.0.down_proj"});
  return modules;
}

// Whether the config targets the routed experts, of an adapter that has no tensors in any MoE block. Only the family's
// own names count then, since configs often list
// gate_proj and the like for every model, and PEFT passes over a name that matches nothing.
bool names_routed_experts(ConfigTargets& targets, const ModelSpec& model, const std::string& experts) {
  const auto is_parameter = [&](const char* name) { return targets.has_parameter(text("{}.{}", experts, name)); };
  const auto is_module = [&](const char* name) {
    const std::string module = text("{}.0.{}", experts, name);
    return !targets.is_all_linear() && targets.selects(module) && !targets.excludes(module);
  };
  const ExpertModules modules = model.family->modules;
  return std::ranges::any_of(std::array{"gate_up_proj", "up_proj", "down_proj"}, is_parameter) ||
         (modules == ExpertModules::kProj &&
          std::ranges::any_of(std::array{"gate_proj", "up_proj", "down_proj"}, is_module)) ||
         (modules == ExpertModules::kW123 && std::ranges::any_of(std::array{"w1", "w2", "w3"}, is_module));
}

void note_lost_layers(StoredAdapter& stored, const ModelSpec& model, Notes& notes) {
  ConfigTargets& targets = stored.config().targets();
  if (!targets.is_stated() || stored.blocks().size() == model.moe_layers.size()) return;
  const std::set<std::string> modules = usual_modules(stored);
  const std::string_view path = layers_path(stored);
  std::vector<int> lost;
  for (const int layer : model.moe_layers) {
    if (stored.blocks().contains(layer)) continue;
    const std::string block = joined({path, std::to_string(layer), model.family->block});
    const auto is_targeted = [&](const std::string& module) {
      return targets.selected_as(text("{}.{}", block, module), &model, false).has_value();
    };
    const auto names_experts = [&](const std::string& name) { return names_routed_experts(targets, model, name); };
    if (stored.blocks().empty() ? std::ranges::any_of(respellings(block + ".experts", &model, false), names_experts)
                                : std::ranges::any_of(modules, is_targeted)) {
      lost.push_back(layer);
    }
  }
  if (lost.empty()) return;
  notes.insert(
      text("assumed that the MoE block of layer{} {} is not adapted: the config targets it, but it has no "
           "tensors",
           lost.size() > 1 ? "s" : "", ranges_text(lost)));
}

// prime-rl lists the modules that it trains in full, and leaves them out of the file. PEFT saves all that it lists and
// finds, so in its configs a name without tensors is one that the model lacks.
void note_lost_modules_to_save(StoredAdapter& stored, Notes& notes) {
  if (is_by_peft(stored.config())) return;
  const std::vector<std::string> listed = stored.config().settings().strings("modules_to_save");
  const auto is_whole = [](const AdapterTensor* tensor) { return !contains(tensor->key, ".lora_"); };
  if (listed.empty() || std::ranges::any_of(stored.outside(), is_whole)) return;
  notes.insert(
      text("assumed that {} is unchanged: modules_to_save lists it, but it has no tensors", in_quotes(listed[0])));
}

}  // namespace

void note_doubts(StoredAdapter& stored, Notes& notes) {
  const AdapterConfig& config = stored.config();
  if (!config.has_alpha()) {
    notes.insert("assumed PEFT's default of 8 for lora_alpha, which is not given");
  }
  if (config.has_zero_alpha()) notes.insert("it has an alpha of 0, and changes nothing where that applies");
  note_other_pickles(stored, notes);
  note_lost_modules_to_save(stored, notes);
  if (stored.model() == nullptr) return;
  note_other_base(config, *stored.model(), notes);
  note_lost_layers(stored, *stored.model(), notes);
}

void note_lost_projections(StoredAdapter& stored, int layer, std::span<const Update> updates, Notes& notes) {
  ConfigTargets& targets = stored.config().targets();
  const ModelSpec* model = stored.model();
  if (model == nullptr || !targets.is_stated()) return;
  const std::string experts = joined({layers_path(stored), std::to_string(layer), model->family->block, "experts"});
  const bool has_modules =
      std::ranges::any_of(updates, [](const Update& it) { return it.module.is_routed() && !it.fused; });
  const bool gated = model->family->gated;
  const auto is_parameter = [&](const std::string& name) { return targets.has_parameter(name); };
  for (const Target target : {Target::kGate, Target::kUp, Target::kDown}) {
    const auto adapts = [&](const Update& it) {
      return it.module.target == target || (target == Target::kUp && it.module.with_up);
    };
    if (!model->shape_of({target}) || std::ranges::any_of(updates, adapts)) continue;
    const std::string own = text("{}_proj", name_of(target));
    const std::string parameter = gated && target != Target::kDown ? "gate_up_proj" : own;
    if (has_modules ? targets.selected_as(text("{}.0.{}", experts, own), model, false).has_value()
                    : std::ranges::any_of(respellings(text("{}.{}", experts, parameter), model, false), is_parameter)) {
      notes.insert(text("assumed that {} is not adapted: the config targets it, but it has no tensors",
                        has_modules ? own : parameter));
    }
  }
}

}  // namespace moiety::formats
