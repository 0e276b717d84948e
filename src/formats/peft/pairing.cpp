#include "formats/peft/pairing.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "formats/peft/writer.hpp"

namespace moiety::formats {
namespace {

constexpr std::string_view kInnerWrapper = ".base_layer";

[[noreturn]] void refuse(const AdapterTensor& tensor) {
  const std::string_view what = contains(tensor.key, "lora_magnitude_vector") ? "is a DoRA magnitude (use_dora)"
                                : contains(tensor.name, "lora_B.bias")        ? "is a LoRA bias (lora_bias)"
                                : contains(tensor.name, ".lora_experts.")
                                    ? "is of an expert that KTransformers adds (kt_use_lora_experts)"
                                : !contains(tensor.name, "lora_") ? "replaces a base tensor (modules_to_save or bias)"
                                                                  : "has a name of no known layout";
  unsupported(*tensor.file, "tensor {} in the MoE block {}, which is not supported", in_quotes(tensor.name), what);
}

// "layers.3.experts.up_lora_a" is a stack of all experts.
std::pair<Update, bool> name_ktransformers(const AdapterTensor& tensor) {
  const LayerName place = *in_decoder(tensor.key);
  for (const Target target : {Target::kGate, Target::kUp, Target::kDown}) {
    for (const bool is_b : {false, true}) {
      if (!place.block.empty() || place.rest != text("experts.{}_lora_{}", name_of(target), is_b ? 'b' : 'a')) continue;
      return {{{target}, false, text("layers.{}.experts.{}", place.layer, name_of(target))}, is_b};
    }
  }
  refuse(tensor);
}

// The sizes of a fused pair that are not its ranks: A's columns and B's rows. Zero for a factor that is not there.
using Sides = std::array<std::int64_t, 2>;

bool fits(const Sides& sides, const MatrixShape& shape) {
  return std::minmax(sides[0], sides[1]) == std::minmax(shape.in, shape.out);
}

class Pairing {
 public:
  Pairing(AdapterConfig& config, const ModelSpec* model) : config_(config), model_(model) {}

  std::vector<Update> pair(std::span<const AdapterTensor* const> tensors) {
    for (const AdapterTensor* tensor : tensors) {
      if (is_by_ktransformers(*tensor)) continue;
      const std::optional<FactorName> factor = as_factor(tensor->key);
      if (!factor) refuse(*tensor);
      const bool is_inner = factor->path.ends_with(kInnerWrapper);
      has_inner_pair_ |= is_inner;
      if ((is_inner || factor->path.ends_with(".experts")) && tensor->shape.size() == 2) {
        (is_inner ? inner_ : outer_)[factor->is_b] = tensor->shape[factor->is_b ? 0 : 1];
      }
    }
    config_.refuse_module_variants();
    for (const AdapterTensor* tensor : tensors) add(*tensor);
    lend_shared_factors();
    std::vector<Update> updates;
    for (auto& [module, update] : by_module_) updates.push_back(finish(std::move(update)));
    return updates;
  }

 private:
  bool is_gated() const { return model_ == nullptr || model_->family->gated; }

  void add(const AdapterTensor& tensor) {
    const std::optional<FactorName> factor = as_factor(tensor.key);
    auto [named, is_b] = is_by_ktransformers(tensor) ? name_ktransformers(tensor)
                                                     : std::pair(name_update(tensor, factor->path), factor->is_b);
    // SGLang calls an ungated expert's one projection w1 or gate_proj.
    if (!is_gated() && named.module.target == Target::kGate) named.module = {Target::kUp, false, named.module.expert};
    const bool is_stack = !named.fused && named.module.is_stack();
    if (tensor.float_view().ndim != (is_stack ? 3 : 2) || tensor.bytes == 0) {
      bad_file(*tensor.file, "tensor {} has shape {}; expected {}", in_quotes(tensor.name), shape_text(tensor.view()),
               is_stack ? "a stack of matrices, since its name has no expert's number" : "a matrix");
    }
    const auto [entry, is_new] = by_module_.try_emplace(named.module, named);
    Update& update = entry->second;
    const AdapterTensor*& place = is_b ? update.b : update.a;
    if (place != nullptr || update.fused != named.fused ||
        (!is_new && is_by_ktransformers(any_of(update)) != is_by_ktransformers(tensor))) {
      bad_file(*tensor.file, "tensors {} and {} adapt the same matrix", in_quotes(any_of(update).name),
               in_quotes(tensor.name));
    }
    place = &tensor;
  }

  static const AdapterTensor& any_of(const Update& update) { return update.a != nullptr ? *update.a : *update.b; }

  Update name_update(const AdapterTensor& tensor, std::string_view path) const {
    const std::optional<LayerName> place = in_decoder(path);
    if (!place) refuse(tensor);
    const std::string_view rest = place->rest;
    path = peft_name(path);
    if (rest == "experts" || rest == "experts.base_layer") return name_fused(tensor, path);
    const std::optional<ModuleName> parsed = parse_module(rest);
    if (rest == "gate_proj" || rest == "up_proj" || rest == "down_proj") {
      for_another_model(tensor, "this layer has an MoE block, not a dense one");
    }
    if (!parsed || !parsed->leaf.empty()) refuse(tensor);
    const bool fused = parsed->module.is_routed() && !rest.starts_with("experts.");  // granitemoe's two stacks
    const std::string parameter = text("{}.weight", path);
    return {parsed->module, fused, fused || config_.targets().has_parameter(parameter) ? parameter : std::string(path)};
  }

  // PEFT wraps the experts module once for each parameter, so a pair's name gives only its depth.
  Update name_fused(const AdapterTensor& tensor, std::string_view path) const {
    const bool is_inner = path.ends_with(kInnerWrapper);
    if (is_inner) path.remove_suffix(kInnerWrapper.size());
    const auto targets = [&](std::string_view name) {
      return config_.targets().has_parameter(text("{}.{}", path, name));
    };
    if (targets("gate_up_proj_bias") || targets("down_proj_bias")) {
      unsupported(config_.file(), "target_parameters names the experts' biases, which is not supported");
    }
    const bool gated = model_ != nullptr ? is_gated() : !targets("up_proj");
    const std::string_view first = gated ? "gate_up_proj" : "up_proj";
    const bool is_first = has_inner_pair_ ? is_inner == first_is_inner(gated)
                                          : lone_pair_is_first(tensor, first, targets(first), targets("down_proj"));
    if (!is_first) return {{Target::kDown}, true, text("{}.down_proj", path)};
    return {{gated ? Target::kGate : Target::kUp, gated}, true, text("{}.{}", path, first)};
  }

  // Whether a block's only fused pair adapts the first projection (gate_up, or up if ungated), and not down.
  bool lone_pair_is_first(const AdapterTensor& tensor, std::string_view first, bool names_first,
                          bool names_down) const {
    if (model_ != nullptr && is_gated()) {
      if (fits(outer_, *model_->shape_of({Target::kGate, true}))) return true;
      if (fits(outer_, *model_->shape_of({Target::kDown})) || names_first == names_down) return false;
    }
    if (!names_first && !names_down) {
      bad_file(
          config_.file(),
          "target_parameters names neither {} nor down_proj, so only a gated model's shapes can tell what tensor {} "
          "adapts",
          first, in_quotes(tensor.name));
    }
    if (names_first && names_down && first == "up_proj") {  // up and a transposed down look alike
      bad_file(config_.file(),
               "target_parameters names both up_proj and down_proj, but tensor {} is of the block's only fused pair; "
               "name just the one that it adapts",
               in_quotes(tensor.name));
    }
    return !names_down;
  }

  // Whether the pair under "base_layer" adapts the first projection. It usually does, but see `may_wrap_down_first`.
  bool first_is_inner(bool gated) const {
    const AdapterLayout& layout = config_.layout();
    if (gated) {
      if (model_ != nullptr) return !fits(inner_, *model_->shape_of({Target::kDown}));
      return inner_[0] + inner_[1] >= outer_[0] + outer_[1];  // gate and up together are larger than down
    }
    if (layout.pair_order) return layout.pair_order == AdapterLayout::PairOrder::kUpFirst;
    if (model_ == nullptr || !may_wrap_down_first(config_)) return true;
    const MatrixShape up = *model_->shape_of({Target::kUp});
    if (!fits(inner_, up)) return true;  // which the check of the shapes then reports
    // Ungated up has the shapes of a transposed down, so the shapes tell them apart only if the orientation is known.
    const std::optional<bool> swapped = layout.orientation ? layout.orientation == AdapterLayout::Orientation::kSwapped
                                                           : writer_swaps(config_, model_->family->fused);
    if (swapped && up.in != up.out) return inner_[0] == (*swapped ? up.out : up.in);
    config_.ask_for(
        "pair_order", "'up_first' or 'down_first'",
        "up and down have the same sizes, and PEFT puts up under base_layer for plain experts, but down for "
        "quantised ones");
  }

  // A file may hold one factor for all experts, and its partner once for each expert. This gives the shared factor to
  // each expert's pair.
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

  // A stack of experts has one scale, so an alpha_pattern that names single experts could not be applied.
  void refuse_alphas_of_single_experts(const Update& update, double scale) const {
    if (update.fused || !update.module.is_stack() || model_ == nullptr || !is_set(config_.settings()["alpha_pattern"]))
      return;
    const std::size_t last = update.name.rfind('.');
    for (int expert = 0; expert < model_->experts; ++expert) {
      const std::string name = text("{}.{}{}", update.name.substr(0, last), expert, update.name.substr(last));
      const double own = config_.rank_and_scale(name, *update.a, model_).scale;
      if (own == scale || own == config_.default_scale()) continue;
      bad_file(config_.file(), "alpha_pattern gives {} its own alpha, but tensor {} holds all experts under one name",
               in_quotes(name), in_quotes(update.a->name));
    }
  }

  RankAndScale rank_and_scale(const Update& update) const {
    const SideFiles& side = config_.side_files();
    // KTransformers' kernels are given r and lora_alpha, and nothing else of the config.
    if (is_by_ktransformers(*update.a)) return side.ktransformers.value_or(config_.plain_rank_and_scale());
    const RankAndScale stated = config_.rank_and_scale(update.name, *update.a, model_);
    refuse_alphas_of_single_experts(update, stated.scale);
    if (!side.experts_share_rank || !update.module.is_routed()) return stated;
    if (model_ == nullptr && update.fused) {
      bad_file(config_.file(), "with moe_rank_scaling, only a model can tell the rank of tensor {}",
               in_quotes(update.a->name));
    }
    const std::int64_t rank =
        model_ == nullptr ? update.a->rows() : std::max<std::int64_t>(stated.rank / model_->config.experts.top_k, 1);
    return {rank, stated.scale * static_cast<double>(stated.rank) / static_cast<double>(rank)};
  }

  Update finish(Update update) const {
    const AdapterTensor& present = any_of(update);
    if (update.a == nullptr || update.b == nullptr) {
      bad_file(*present.file, "tensor {} has no lora_{} to go with it", in_quotes(present.name),
               update.a == nullptr ? 'A' : 'B');
    }
    const std::int64_t rows = update.a->rows();
    if (rows != update.b->columns()) {
      bad_file(*present.file, "tensor {} has rank {}, but its lora_B has rank {}", in_quotes(present.name), rows,
               update.b->columns());
    }
    const auto [rank, scale] = rank_and_scale(update);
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
  Sides inner_{};
  Sides outer_{};
  std::map<Module, Update> by_module_;
};

}  // namespace

std::optional<FactorName> as_factor(std::string_view name) {
  for (const std::string_view suffix : {".lora_A.weight", ".lora_B.weight"}) {
    if (name.ends_with(suffix)) return FactorName{name.substr(0, name.size() - suffix.size()), suffix[6] == 'B'};
  }
  return std::nullopt;
}

bool is_by_ktransformers(const AdapterTensor& tensor) { return tensor.file->filename() == kKTransformersFile; }

std::vector<Update> pair_factors(std::span<const AdapterTensor* const> tensors, AdapterConfig& config,
                                 const ModelSpec* model) {
  return Pairing(config, model).pair(tensors);
}

void for_another_model(const AdapterTensor& tensor, std::string_view why) {
  const std::span shown = std::span(tensor.shape).first(std::min<std::size_t>(tensor.shape.size(), 8));
  bad_file(*tensor.file, "the adapter is for another model: it has tensor {} of shape {}, but {}",
           in_quotes(tensor.name), sizes_text(shown), why);
}

}  // namespace moiety::formats
