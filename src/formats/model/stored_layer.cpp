#include "formats/model/stored_layer.hpp"

#include <algorithm>

namespace moiety::formats {
namespace {

constexpr std::string_view kWeight = "weight";
constexpr std::string_view kBias = "bias";

class LayerFinder {
 public:
  LayerFinder(TensorFolder& folder, const LayerSpec& spec) : folder_(folder), spec_(spec), model_(spec.model) {}

  StoredLayer find(std::span<const BlockTensor> tensors) {
    if (tensors.empty()) bad_file(folder_.file(), "it has no tensors for the MoE block of layer {}", spec_.index);
    for (const BlockTensor& tensor : tensors) add(tensor);
    check_index_is_whole(tensors.front().name);
    for (const auto& [module, leaves] : modules_) check_applied(module);
    StoredLayer layer;
    for (int index = 0; index < kTargets; ++index) {
      const auto target = static_cast<Target>(index);
      if (!model_.shape_of({target})) continue;
      for (const int expert : spec_.experts_of(target)) read(target, expert, layer[target]);
    }
    layer.selection_bias = vector(kSelectionBias, model_.experts);
    layer.expert_scale = vector(kExpertScale, model_.experts);
    layer.router_norm = vector(kRouterNorm, model_.hidden);
    layer.input_norm = vector(kInputNorm, model_.hidden);
    return layer;
  }

 private:
  // The router's tensors that are no matrices, with no name until they are found.
  static Leaves vectors_of(const ModelSpec& model) {
    Leaves vectors;
    if (model.selection_bias) vectors[kSelectionBias];
    if (model.family->router.expert_scale) vectors[kExpertScale];
    if (!model.family->router.input_norm.empty()) vectors.insert({{kRouterNorm, ""}, {kInputNorm, ""}});
    return vectors;
  }

  // ERNIE stores its vector as one row.
  StoredView vector(std::string_view role, std::int64_t size) const {
    if (!vectors_.contains(role)) return {};
    if (vectors_.at(role).empty()) {
      bad_file(folder_.file(), "layer {} lacks the {} of router", spec_.index, role.substr(role.find('.') + 1));
    }
    const StoredTensor& found = folder_.at(vectors_.at(role));
    return found.shape.size() == 2 ? view_of(found, {1, size}).select(0, 0) : view_of(found, {size});
  }

  [[noreturn]] void refuse(std::string_view name) const {
    if (!model_.quantization.method.empty()) refuse_quantized(name);
    unsupported(folder_.file(), "tensor {} is in the MoE block, but a {} block with this config has no use for it",
                in_quotes(name), model_.family->name);
  }

  [[noreturn]] void refuse_quantized(std::string_view name) const {
    model_.quantization.check_readable(name);
    unsupported(folder_.file(), "tensor {} fits no supported layout of quantised weights (quant_method {})",
                in_quotes(name), in_quotes(model_.quantization.method));
  }

  // transformers saves a shared expert of width 0 too. It adds nothing, whatever its gate says.
  bool is_of_empty_shared_expert(const Module& module, std::string_view name) const {
    if (model_.shared_width > 0 || module.is_routed() || module.target == Target::kRouter) return false;
    return module.target == Target::kSharedExpertGate ? model_.family->shared.gated : folder_.at(name).bytes == 0;
  }

  void add(const BlockTensor& tensor) {
    const auto [name, role] = tensor;
    if (role == kTokenTable) {
      unsupported(folder_.file(),
                  "layer {} takes each token's experts from its id (tensor {}), which a layer is not given; Python's "
                  "moiety.load_model runs it",
                  spec_.index, in_quotes(name));
    }
    if (const auto found = vectors_.find(role); found != vectors_.end()) {
      if (!found->second.empty()) clash(found->second, name);
      found->second = name;
      return;
    }
    const std::optional<ModuleName> parsed = parse_module(role);
    if (parsed && is_of_empty_shared_expert(parsed->module, name)) return;
    if (!parsed || !model_.shape_of(parsed->module)) refuse(name);
    std::string_view leaf = parsed->leaf.empty() ? kWeight : parsed->leaf;
    if (parsed->module.is_stack() && leaf == "weight_scale_inv") leaf = "scale_inv";  // of a stack called "….weight"
    const auto [place, is_new] = modules_[parsed->module].emplace(leaf, name);
    if (!is_new) clash(place->second, name);
  }

  [[noreturn]] void clash(std::string_view first, std::string_view second) const {
    bad_file(folder_.file(), "tensors {} and {} give the same weights", in_quotes(first), in_quotes(second));
  }

  bool has_bias(const Module& module) const {
    if (module.is_routed() || module.target == Target::kRouter) return model_.family->biases;
    return model_.dense_biases && module.target != Target::kSharedExpertGate;
  }

  // The module's tensors that are not applied as biases.
  Leaves weight_leaves(const Module& module) const {
    const auto found = modules_.find(module);
    Leaves leaves = found == modules_.end() ? Leaves() : found->second;
    if (has_bias(module)) leaves.erase(kBias);
    return leaves;
  }

  // Refuses a tensor of a plain module that nothing would apply. Those of a quantised one are checked as it is read.
  void check_applied(const Module& module) const {
    const Leaves leaves = weight_leaves(module);
    if (is_quantized(model_, leaves)) return;
    for (const auto& [leaf, name] : leaves) {
      if (leaf != kWeight) refuse(name);
    }
  }

  // A tensor that a shard has and the index leaves out would be ignored here, and loaded by transformers.
  void check_index_is_whole(std::string_view any_name) const {
    if (model_.description) return;  // reading the rest of the model checks all of the index
    folder_.open_shards_that_mention(text(".{}.", joined({std::to_string(spec_.index), in_decoder(any_name)->block})));
    for (const StoredTensor* tensor : folder_.unlisted()) {
      const std::optional<LayerName> place = in_decoder(tensor->name);
      if (!place || place->layer != spec_.index || !model_.holds(*place)) continue;
      bad_file(*tensor->file, "tensor {} is in the MoE block, but not in the index", in_quotes(tensor->name));
    }
  }

  // The one module that holds this expert's matrix: its own or all experts', alone or as half of gate and up.
  Module holder_of(Target target, int expert) const {
    const Module own{target, false, Module{target}.is_routed() ? expert : kAllExperts};
    std::vector<Module> candidates{own};
    if (own.is_routed()) candidates.push_back({target});
    if (target == Target::kGate || target == Target::kUp) {
      candidates.insert(candidates.end(), {{Target::kGate, true, expert}, {Target::kGate, true}});
    }
    std::erase_if(candidates, [&](const Module& module) { return !modules_.contains(module); });
    if (candidates.size() > 1) {
      clash(modules_.at(candidates[0]).begin()->second, modules_.at(candidates[1]).begin()->second);
    }
    return candidates.empty() ? own : candidates[0];
  }

  const StoredTensor& stored(const Module& module, std::string_view leaf) const {
    const auto leaves = modules_.find(module);
    if (leaves == modules_.end() || !leaves->second.contains(leaf)) {
      bad_file(folder_.file(), "layer {} lacks the {} of {}", spec_.index, leaf, describe(module));
    }
    return folder_.at(leaves->second.at(leaf));
  }

  StoredView tensor(const Module& module, std::string_view leaf, const std::vector<std::int64_t>& shape) const {
    return view_of(stored(module, leaf), shape);
  }

  StoredView view_of(const StoredTensor& found, const std::vector<std::int64_t>& shape) const {
    if (!model_.quantization.method.empty() && !found.is_float()) refuse_quantized(found.name);
    const StoredView view = found.float_view();
    if (found.shape != shape) {
      bad_file(*found.file, "tensor {} has shape {}, but config.json implies {}", in_quotes(found.name),
               shape_text(view), sizes_text(shape));
    }
    return view;
  }

  // Whether stacked experts are [E, in, out]. Some families are saved in both orders, and then the shapes must tell. A
  // square matrix cannot, but down [H, I] and gate_up [2I, H] are never both square.
  bool stacks_are_in_out() const {
    if (model_.family->fused.axes != Axes::kByShape) return model_.family->fused.axes == Axes::kInOut;
    const MatrixShape down = *model_.shape_of({Target::kDown});
    const Module telling =
        down.in != down.out || !model_.family->gated ? Module{Target::kDown} : Module{Target::kGate, true};
    const std::vector<std::int64_t>& shape = stored(telling, kWeight).shape;
    return shape.size() == 3 && shape[1] == model_.shape_of(telling)->in;
  }

  // One expert's [out, in] matrix of a module.
  StoredView plain_weight(const Module& module, int expert) const {
    const auto [out, in] = *model_.shape_of(module);
    if (!module.is_stack()) return tensor(module, kWeight, {out, in});
    if (!stacks_are_in_out()) return tensor(module, kWeight, {model_.experts, out, in}).select(0, expert);
    return tensor(module, kWeight, {model_.experts, in, out}).select(0, expert).transpose(0, 1);
  }

  StoredView bias(const Module& module, int expert) const {
    const std::int64_t out = model_.shape_of(module)->out;
    return module.is_stack() ? tensor(module, kBias, {model_.experts, out}).select(0, expert)
                             : tensor(module, kBias, {out});
  }

  // One kernel runs all experts of a projection, so they must have one format. `expert` is the one just added.
  void check_alike(Target target, int expert, const StoredProjection& projection) const {
    const std::vector<StoredMatrix>& quantized = projection.quantized;
    if (quantized.empty() || (projection.weights.empty() && quantized.front().form == quantized.back().form)) return;
    unsupported(folder_.file(),
                "experts of one projection that differ in format are not supported: up to expert {}, {} "
                "of layer {} is both {} and {}",
                expert, name_of(target), spec_.index, projection.format(),
                projection.weights.empty() ? describe(quantized.back().form) : "plain");
  }

  void read(Target target, int expert, StoredProjection& projection) const {
    const Module module = holder_of(target, expert);
    const auto own_part = [&](const StoredView& view) {
      return module.with_up ? half_of(view, target, model_.family->fused.interleaved_in_files()) : view;
    };
    if (Leaves leaves = weight_leaves(module); is_quantized(model_, leaves)) {
      const bool in_out = module.is_stack() && leaves.contains(kWeight) && stacks_are_in_out();
      projection.quantized.push_back(find_matrix(folder_, model_, module, std::move(leaves), target, expert, in_out));
    } else {
      projection.weights.push_back(own_part(plain_weight(module, expert)));
    }
    check_alike(target, expert, projection);
    if (has_bias(module)) projection.biases.push_back(own_part(bias(module, expert)));
  }

  TensorFolder& folder_;
  const LayerSpec& spec_;
  const ModelSpec& model_;
  std::map<Module, Leaves> modules_;
  Leaves vectors_ = vectors_of(model_);
};

}  // namespace

StoredLayer find_layer(StoredModel& model, const LayerSpec& spec) {
  return LayerFinder(model.tensors(), spec).find(model.block(spec.index));
}

}  // namespace moiety::formats
