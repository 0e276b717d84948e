#include "formats/stored_adapter.hpp"

#include <algorithm>
#include <set>

#include "core/runtime.hpp"

namespace moiety::formats {
namespace {

constexpr std::string_view kInnerWrapper = ".base_layer";

// Outside the block, the factors that meet the hidden state, and so can be checked against any model.
constexpr std::string_view kReadHidden[] = {
    "q_proj",  "k_proj",    "v_proj",  "qkv_proj", "q_a_proj", "kv_a_proj_with_mqa",
    "in_proj", "gate_proj", "up_proj", "lm_head"};
constexpr std::string_view kWriteHidden[] = {"o_proj", "out_proj", "down_proj"};

// "<path>.lora_A.weight"
struct FactorName {
  std::string_view path;
  bool is_b = false;
};

std::optional<FactorName> as_factor(std::string_view name) {
  for (const std::string_view suffix :
       {".lora_A.weight", ".lora_B.weight", ".lora_A.default.weight", ".lora_B.default.weight"}) {
    if (name.ends_with(suffix)) return FactorName{name.substr(0, name.size() - suffix.size()), suffix[6] == 'B'};
  }
  return std::nullopt;
}

bool contains(std::string_view name, std::string_view part) { return name.find(part) != name.npos; }

[[noreturn]] void refuse(const StoredTensor& tensor) {
  const std::string_view what = contains(tensor.name, "lora_magnitude_vector") ? "is a DoRA magnitude (use_dora)"
                                : contains(tensor.name, "lora_B.bias")         ? "is a LoRA bias (lora_bias)"
                                : !contains(tensor.name, "lora_") ? "replaces a base tensor (modules_to_save or bias)"
                                                                  : "has a name of no known layout";
  unsupported(*tensor.file, "tensor {} in the MoE block {}, which is not supported", in_quotes(tensor.name), what);
}

void check_outside(const StoredTensor& tensor, const ModelSpec& model) {
  if (in_other_tower(tensor.name)) return;
  if (const std::optional<LayerName> place = in_decoder(tensor.name)) {
    if (place->layer >= model.layers + model.prediction_layers) {
      for_another_model(tensor, text("the model has {} layers", model.layers));
    }
    if (place->layer >= model.layers) return;
    if (has_moe_part(tensor.name)) {
      for_another_model(tensor, model.is_moe(place->layer) ? text("the family {} has no block called {}",
                                                                  model.family->name, in_quotes(place->block))
                                                           : text("layer {} has no MoE block", place->layer));
    }
  }
  const std::optional<FactorName> factor = as_factor(tensor.name);
  if (!factor || tensor.shape.size() != 2) return;
  const std::string_view module = factor->path.substr(factor->path.rfind('.') + 1);
  const auto meets_hidden =
      factor->is_b ? std::ranges::count(kWriteHidden, module) : std::ranges::count(kReadHidden, module);
  if (meets_hidden > 0 && tensor.shape[factor->is_b ? 0 : 1] != model.hidden) {
    for_another_model(tensor, text("the hidden size is {}", model.hidden));
  }
}

// Pairs the factors of one block.
class Pairing {
 public:
  Pairing(AdapterConfig& config, const ModelSpec* model) : config_(config), model_(model) {}

  std::vector<Update> pair(std::span<const StoredTensor* const> tensors) {
    for (const StoredTensor* tensor : tensors) {
      const std::optional<FactorName> factor = as_factor(tensor->name);
      if (!factor) refuse(*tensor);
      has_inner_pair_ |= factor->path.ends_with(kInnerWrapper);
      if (factor->path.ends_with(".experts") && tensor->shape.size() == 2) {
        outer_sides_[factor->is_b] = tensor->shape[factor->is_b ? 0 : 1];
      }
    }
    config_.refuse_module_variants();
    for (const StoredTensor* tensor : tensors) add(*tensor);
    lend_shared_factors();
    std::vector<Update> updates;
    for (auto& [module, update] : by_module_) updates.push_back(finish(std::move(update)));
    return updates;
  }

 private:
  bool is_gated() const { return model_ == nullptr || model_->family->gated; }

  void add(const StoredTensor& tensor) {
    const FactorName factor = *as_factor(tensor.name);
    Update named = name_update(tensor, factor.path);
    // SGLang calls an ungated expert's one projection w1 or gate_proj.
    if (!is_gated() && named.module.target == Target::kGate) named.module = {Target::kUp, false, named.module.expert};
    const bool is_stack = !named.fused && named.module.is_routed() && named.module.expert == kAllExperts;
    if (tensor.float_view().ndim != (is_stack ? 3 : 2) || tensor.bytes.empty()) {
      bad_file(*tensor.file, "tensor {} has shape {}; expected {}", in_quotes(tensor.name), shape_text(tensor.view()),
               is_stack ? "a stack of matrices, since its name has no expert's number" : "a matrix");
    }
    Update& update = by_module_.try_emplace(named.module, named).first->second;
    const StoredTensor*& place = factor.is_b ? update.b : update.a;
    if (place != nullptr || update.fused != named.fused) {
      bad_file(*tensor.file, "tensors {} and {} adapt the same matrix", in_quotes(any_of(update).name),
               in_quotes(tensor.name));
    }
    place = &tensor;
  }

  static const StoredTensor& any_of(const Update& update) { return update.a != nullptr ? *update.a : *update.b; }

  Update name_update(const StoredTensor& tensor, std::string_view path) const {
    const std::string_view rest = in_decoder(path)->rest;
    path = peft_name(path);
    if (rest == "experts" || rest == "experts.base_layer") return name_fused(tensor, path);
    const std::optional<ModuleName> parsed = parse_module(rest);
    if (rest == "gate_proj" || rest == "up_proj" || rest == "down_proj") {
      for_another_model(tensor, "this layer has an MoE block, not a dense one");
    }
    if (!parsed || !parsed->leaf.empty()) refuse(tensor);
    const bool fused = parsed->module.is_routed() && !rest.starts_with("experts.");  // granitemoe's two stacks
    const std::string parameter = text("{}.weight", path);
    return {parsed->module, fused, fused || config_.targets_parameter(parameter) ? parameter : std::string(path)};
  }

  // PEFT wraps the experts module once for each parameter, so a pair's name gives only its depth.
  Update name_fused(const StoredTensor& tensor, std::string_view path) const {
    const bool is_inner = path.ends_with(kInnerWrapper);
    if (is_inner) path.remove_suffix(kInnerWrapper.size());
    const auto targets = [&](std::string_view name) { return config_.targets_parameter(text("{}.{}", path, name)); };
    if (targets("gate_up_proj_bias") || targets("down_proj_bias")) {
      unsupported(config_.file(), "target_parameters names the experts' biases, which is not supported");
    }
    const bool gated = model_ != nullptr ? is_gated() : !targets("up_proj");
    const std::string_view first = gated ? "gate_up_proj" : "up_proj";
    bool is_first = has_inner_pair_ ? is_inner : targets(first) && !targets("down_proj");
    if (!has_inner_pair_ && targets(first) == targets("down_proj")) {
      if (model_ != nullptr && gated) {  // the config does not tell, but the shapes do
        const MatrixShape gate_up = *model_->shape_of({Target::kGate, true});
        is_first = std::minmax(outer_sides_[0], outer_sides_[1]) == std::minmax(gate_up.in, gate_up.out);
      } else if (!targets(first)) {
        bad_file(config_.file(),
                 "target_parameters names neither {} nor down_proj, so only a gated model's shapes can tell what "
                 "tensor {} adapts",
                 first, in_quotes(tensor.name));
      } else if (!gated) {  // up has the shapes of a swapped down
        bad_file(config_.file(),
                 "target_parameters names both up_proj and down_proj, but tensor {} is of the block's only fused pair; "
                 "name just the one that it adapts",
                 in_quotes(tensor.name));
      }
    }
    if (!is_first) return {{Target::kDown}, true, text("{}.down_proj", path)};
    return {{gated ? Target::kGate : Target::kUp, gated}, true, text("{}.{}", path, first)};
  }

  // A factor that all experts share may have numbered partners.
  void lend_shared_factors() {
    std::set<Module> lent;
    for (auto& [module, update] : by_module_) {
      const auto all = by_module_.find({module.target, module.with_up});
      if (module.expert == kAllExperts || all == by_module_.end() || all->second.fused) continue;
      if ((all->second.a == nullptr) == (update.a == nullptr) || (all->second.b == nullptr) == (update.b == nullptr)) {
        continue;
      }
      (update.a == nullptr ? update.a : update.b) = &any_of(all->second);
      lent.insert(all->first);
    }
    for (const Module& module : lent) by_module_.erase(module);
  }

  Update finish(Update update) const {
    const StoredTensor& present = any_of(update);
    if (update.a == nullptr || update.b == nullptr) {
      bad_file(*present.file, "tensor {} has no lora_{} to go with it", in_quotes(present.name),
               update.a == nullptr ? 'A' : 'B');
    }
    const std::int64_t rows = update.a->shape.rbegin()[1];
    if (rows != update.b->shape.back()) {
      bad_file(*present.file, "tensor {} has rank {}, but its lora_B has rank {}", in_quotes(present.name), rows,
               update.b->shape.back());
    }
    const auto [rank, scale] = config_.rank_and_scale(update.name);
    if (update.fused ? rows % rank != 0 : rows != rank) {
      bad_file(config_.file(), "it gives {} the rank {}, but tensor {} has shape {}", in_quotes(update.name), rank,
               in_quotes(present.name), shape_text(present.view()));
    }
    if (rank > kMaxRank) {
      unsupported(*present.file, "tensor {} has rank {}, and the limit is {}", in_quotes(present.name), rank, kMaxRank);
    }
    update.rank = rank;
    update.scale = scale;
    return update;
  }

  AdapterConfig& config_;
  const ModelSpec* model_;
  bool has_inner_pair_ = false;
  std::int64_t outer_sides_[2] = {};  // a and b of the outer fused pair
  std::map<Module, Update> by_module_;
};

// PEFT saves a pair for every parameter that it targets, so one without its pair was lost on the way here.
void note_lost_pairs(std::span<const Update> updates, const AdapterConfig& config, std::set<std::string>& notes) {
  for (const Update& update : updates) {
    const std::string_view name = update.name;
    const bool is_down = name.ends_with(".experts.down_proj");
    if (!update.fused || !(is_down || name.ends_with(".experts.gate_up_proj") || name.ends_with(".experts.up_proj"))) {
      continue;
    }
    const std::string_view other = is_down ? "gate_up_proj" : "down_proj";
    const auto adapts_other = [&](const Update& it) {
      return it.module.is_routed() && (it.module.target == Target::kDown) != is_down;
    };
    if (config.targets_parameter(text("{}.{}", name.substr(0, name.rfind('.')), other)) &&
        std::ranges::none_of(updates, adapts_other)) {
      notes.insert(text("assumed that {} is not adapted: target_parameters names it, but it has no tensors", other));
    }
  }
}

}  // namespace

StoredAdapter::StoredAdapter(const std::filesystem::path& folder, const ModelSpec* model)
    : model_(model), config_(folder), folder_(folder, "adapter_model") {
  if (folder_.index().empty()) bad_file(folder_.file(), "it holds no tensors");
  std::set<std::pair<int, std::string_view>> named_blocks;
  for (const auto& [name, shard] : folder_.index()) {
    const std::optional<LayerName> place = model == nullptr ? in_decoder(name) : std::nullopt;
    if (place && has_moe_part(name)) named_blocks.emplace(place->layer, place->block);
  }
  for (const auto& [name, shard] : folder_.index()) {
    const std::optional<LayerName> place = in_decoder(name);
    const bool inside = place && (model != nullptr ? model->is_moe(place->layer) && model->is_block(place->block)
                                                   : named_blocks.contains({place->layer, place->block}));
    (inside ? blocks_[place->layer] : outside_).push_back(&folder_.at(name));
  }
}

void StoredAdapter::check_whole() const {
  config_.refuse_model_variants();
  bool recognised = !blocks_.empty();
  for (const StoredTensor* tensor : outside_) {
    const std::string_view name = tensor->name;
    const bool placed = in_decoder(name) || in_other_tower(name);
    if (!placed && has_moe_part(name)) {
      unsupported(*tensor->file, "tensor {} names an MoE module, but not a layer of a known model", in_quotes(name));
    }
    if (model_ != nullptr) check_outside(*tensor, *model_);
    recognised |= placed || contains(name, "lm_head") || contains(name, "embed_tokens") || contains(name, "embeddings");
  }
  if (!recognised && model_ != nullptr) for_another_model(*outside_.front(), "no tensor names a part of the model");
}

std::vector<Update> StoredAdapter::updates(int layer, std::set<std::string>& notes) {
  if (!config_.settings().has("lora_alpha"))
    notes.insert("assumed PEFT's default of 8 for lora_alpha, which is not given");
  std::vector<Update> paired = Pairing(config_, model_).pair(blocks_.at(layer));
  note_lost_pairs(paired, config_, notes);
  return paired;
}

void for_another_model(const StoredTensor& tensor, std::string_view why) {
  std::string shape;
  for (const std::int64_t size : std::span(tensor.shape).first(std::min<std::size_t>(tensor.shape.size(), 8))) {
    shape += text("{}{}", shape.empty() ? "" : ", ", size);
  }
  bad_file(*tensor.file, "the adapter is for another model: it has tensor {} of shape [{}], but {}",
           in_quotes(tensor.name), shape, why);
}

void check_values(std::span<const StoredTensor* const> tensors, DType dtype) {
  for (const StoredTensor* tensor : tensors) {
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
