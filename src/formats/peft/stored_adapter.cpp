#include "formats/peft/stored_adapter.hpp"

#include <algorithm>
#include <set>

#include "core/runtime.hpp"
#include "formats/peft/adapter_notes.hpp"
#include "formats/peft/adapter_views.hpp"
#include "formats/peft/other_files.hpp"

namespace moiety::formats {
namespace {

// Modules outside the MoE blocks that read or write the hidden state. One of their factors has the hidden size, which
// shows whether the adapter is for this model.
constexpr std::string_view kReadHidden[] = {
    "q_proj",  "k_proj",    "v_proj",  "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa",
    "in_proj", "gate_proj", "up_proj", "lm_head"};
constexpr std::string_view kWriteHidden[] = {"o_proj", "out_proj", "down_proj"};

void check_outside(const AdapterTensor& tensor, const ModelSpec& model) {
  if (in_other_tower(tensor.key)) return;
  if (const std::optional<LayerName> place = in_decoder(tensor.key)) {
    if (place->layer >= model.layers + model.prediction_layers) {
      for_another_model(tensor, text("the model has {} layers", model.layers));
    }
    if (place->layer >= model.layers) return;
    if (has_moe_part(tensor.key)) {
      for_another_model(tensor, model.is_moe(place->layer) ? text("the family {} has no block called {}",
                                                                  model.family->name, in_quotes(place->block))
                                                           : text("layer {} has no MoE block", place->layer));
    }
  }
  const std::optional<FactorName> factor = as_factor(tensor.key);
  if (!factor || tensor.shape.size() != 2) return;
  const std::string_view module = factor->path.substr(factor->path.rfind('.') + 1);
  const auto meets_hidden =
      factor->is_b ? std::ranges::count(kWriteHidden, module) : std::ranges::count(kReadHidden, module);
  if (meets_hidden > 0 && (factor->is_b ? tensor.rows() : tensor.columns()) != model.hidden) {
    for_another_model(tensor, text("the hidden size is {}", model.hidden));
  }
}

// The expert's number is the last in a name, in every trainer's spelling.
std::string with_expert(std::string name, int old_number, int number) {
  const std::size_t at = (name + ".").rfind(text(".{}.", old_number));
  if (at == name.npos || at < name.find(".experts.")) return name;
  return name.replace(at + 1, std::to_string(old_number).size(), std::to_string(number));
}

}  // namespace

StoredAdapter::StoredAdapter(const std::filesystem::path& folder, std::optional<ModelSpec> model,
                             const AdapterLayout& layout)
    : model_(std::move(model)), folder_(folder), config_(folder_, layout), tensors_(folder_, config_.stem()) {
  for (const std::string_view file : kFurtherTensorFiles) {
    if (folder_.has(file)) further_files_.emplace_back(folder_.open(file));
  }
  sort_into_layers();
  if (translated_.empty() && (!model_ || !model_->description || tensors_.index().empty()))
    bad_file(tensors_.file(), "it holds no tensors");
  // This comes early, since a mix of two saves would otherwise fail a later check with a misleading message.
  folder_.check_unchanged();
}

void StoredAdapter::add(const StoredTensor& tensor) {
  std::optional<AdapterTensor> translated = translate(tensor, config_.plain_rank_and_scale().rank, model());
  if (!translated) return;
  translated->convention.always_applies |= is_by_ktransformers(*translated);  // the config is about the other file
  if (std::optional<std::string> usual = model_ ? model_->usual_name(translated->key) : std::nullopt) {
    if (usual->empty()) return;
    translated->key = *std::move(usual);
  }
  translated_.push_back(*std::move(translated));
}

void StoredAdapter::turn_to(ModelSpec model) {
  model_ = std::move(model);
  blocks_.clear();
  outside_.clear();
  translated_.clear();
  sort_into_layers();
}

void StoredAdapter::sort_into_layers() {
  for (const auto& [name, shard] : tensors_.index()) add(tensors_.at(name));
  for (const SafetensorsFile& file : further_files_) {
    for (const auto& [name, tensor] : file.tensors()) add(tensor);
  }
  std::set<std::pair<int, std::string_view>> named_blocks;
  for (const AdapterTensor& tensor : translated_) {
    const std::optional<LayerName> place = model_ ? std::nullopt : in_decoder(tensor.key);
    if (place && has_moe_part(tensor.key)) named_blocks.emplace(place->layer, place->block);
  }
  for (const AdapterTensor& tensor : translated_) {
    const std::optional<LayerName> place = in_decoder(tensor.key);
    bool inside = place && (model_ ? model_->holds(*place) : named_blocks.contains({place->layer, place->block}));
    if (is_by_ktransformers(tensor)) {
      if (!place) unsupported(*tensor.file, "tensor {} has a name of no known layout", in_quotes(tensor.name));
      if (model_ && !model_->is_moe(place->layer)) {
        for_another_model(tensor, text("layer {} has no MoE block", place->layer));
      }
      inside = true;
    }
    (inside ? blocks_[place->layer] : outside_).push_back(&tensor);
  }
}

void StoredAdapter::check_whole() const {
  config_.refuse_model_variants();
  refuse_other_factors(*this);
  if (model_ && model_->description) return;  // whoever gave that checks the rest against the model's modules
  bool recognised = !blocks_.empty();
  for (const AdapterTensor* tensor : outside_) {
    const std::string_view name = tensor->key;
    const bool placed = in_decoder(name) || in_other_tower(name);
    if (!placed && has_moe_part(name)) {
      unsupported(*tensor->file, "tensor {} names an MoE module, but not a layer of a known model",
                  in_quotes(tensor->name));
    }
    if (model_) check_outside(*tensor, *model_);
    recognised |= placed || contains(name, "lm_head") || contains(name, "embed_tokens") || contains(name, "embeddings");
  }
  if (!recognised && model_) for_another_model(*outside_.front(), "no tensor names a part of the model");
}

std::string StoredAdapter::require_targeted(std::string_view name, const AdapterTensor& tensor) {
  if (name.ends_with(".weight")) name = name.substr(0, name.rfind('.'));
  ConfigTargets& targets = config_.targets();
  const std::string written = tensor.as_written(name);
  if (written == name || !targets.excludes(written)) {
    if (std::optional<std::string> found = targets.selected_as(name, model())) return *std::move(found);
    if (!targets.excludes(name) && targets.selects(written)) return written;
  }
  bad_file(config_.file(),
           "its targets leave out tensor {}, which PEFT would ignore and other engines would apply. Make "
           "target_modules, target_parameters, exclude_modules and layers_to_transform agree with the tensors",
           in_quotes(tensor.name));
}

void StoredAdapter::check_experts(std::span<const Update> updates, const Update& present,
                                  const std::string& targeted_as, Notes& notes) {
  std::vector<bool> adapted(model_->experts);
  for (const Update& update : updates) {
    const auto [target, with_up, expert] = update.module;
    if (target != present.module.target && !(with_up && present.module.target == Target::kUp)) continue;
    // A stack has every expert, and a number past the last is refused when the factors are placed.
    if (expert == kAllExperts || expert >= model_->experts) return;
    adapted[expert] = true;
  }
  ConfigTargets& targets = config_.targets();
  std::vector<int> missing;
  for (int expert = 0; expert < model_->experts; ++expert) {
    if (!adapted[expert] && !targets.excludes(with_expert(present.name, present.module.expert, expert)) &&
        targets.selects(with_expert(targeted_as, present.module.expert, expert))) {
      missing.push_back(expert);
    }
  }
  if (missing.empty()) return;
  if (!targets.is_stated()) {
    notes.insert("assumed that the experts without tensors are not adapted, since the config names no targets");
    return;
  }
  bad_file(*present.a->file,
           "it lacks the {} of expert{} {} in layer {}, which its config targets. It may be one rank's part of a save, "
           "or for a model with fewer experts. If those experts were not trained, leave them out of target_modules",
           describe({present.module.target, present.module.with_up}), missing.size() > 1 ? "s" : "",
           ranges_text(missing), in_decoder(present.name)->layer);
}

std::vector<Update> StoredAdapter::updates(int layer, Notes& notes) {
  std::vector<Update> paired = pair_factors(blocks_.at(layer), config_, model());
  if (model_) view_updates(paired, config_, *model_, notes);  // first, since sizes that differ explain all else
  std::set<Target> counted;
  for (const Update& update : paired) {
    if (update.a->convention.always_applies) continue;
    const std::string targeted_as = require_targeted(update.name, *update.a);
    if (model_ && update.module.expert != kAllExperts && counted.insert(update.module.target).second) {
      check_experts(paired, update, targeted_as, notes);
    }
  }
  note_lost_projections(*this, layer, paired, notes);
  return paired;
}

void check_values(std::span<const AdapterTensor* const> tensors, DType dtype) {
  for (const AdapterTensor* tensor : tensors) {
    const Tensor aligned = tensor->read();
    if (!host_runtime().find_non_finite({&aligned.view(), 1}, dtype, {})) continue;
    if (host_runtime().find_non_finite({&aligned.view(), 1}, DType::kF32, {})) {
      bad_file(*tensor->file, "tensor {} has values that are not finite (NaN or infinity)", in_quotes(tensor->name));
    }
    bad_file(*tensor->file, "tensor {} has values that are not finite as {}, the layer's dtype",
             in_quotes(tensor->name), name_of(dtype));
  }
}

}  // namespace moiety::formats
