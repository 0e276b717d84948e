#include "formats/peft/dense_adapter.hpp"

#include <algorithm>
#include <set>

#include "formats/formats.hpp"
#include "moiety/detail/adapter_files.hpp"

namespace moiety {
namespace formats {
namespace {

using detail::RawTensor;

RawTensor values_of(const AdapterTensor& tensor) {
  if (!tensor.convention.transposed || tensor.shape.size() != 2) return tensor.read_raw(DType::kF32);
  const StoredView view = tensor.float_view().transpose(0, 1);
  const Tensor bytes(DType::kU8, {}, {tensor.bytes});
  view.copy_to(TensorView::contiguous(bytes.view().data, view.dtype, {}, {tensor.rows(), tensor.columns()}));
  return {tensor.dtype, {tensor.rows(), tensor.columns()}, bytes};
}

// Of the module that the tensor adapts, which the config must target. Zeros for a tensor that is not LoRA's.
RankAndScale rank_and_scale_of(const AdapterTensor& tensor, StoredAdapter& stored) {
  AdapterConfig& config = stored.config();
  config.refuse_changed_base();
  const std::string_view name = peft_name(tensor.key);
  if (!contains(name, ".lora_")) return {};
  const std::string module(name.substr(0, name.find(".lora_")));
  // PEFT adapts a head that is tied to the embeddings with them, and does not list it.
  if (!module.ends_with("lm_head") || !config.settings().flag("ensure_weight_tying")) {
    stored.require_targeted(module, tensor);
  }
  const std::string parameter = module + ".weight";
  return config.rank_and_scale(config.targets().has_parameter(parameter) ? parameter : module, tensor, stored.model());
}

}  // namespace

void check_dense(StoredAdapter& stored) {
  std::set<std::string_view> keys;
  for (const AdapterTensor* tensor : stored.outside()) keys.insert(tensor->key);
  for (const AdapterTensor* tensor : stored.outside()) {
    if (is_in_prediction_layers(tensor->key, stored.model()->layers)) continue;
    const std::int64_t rank = rank_and_scale_of(*tensor, stored).rank;
    if (tensor->is_float() && tensor->shape.size() <= TensorView::kMaxDims) check_values({&tensor, 1}, DType::kF32);
    const std::optional<FactorName> factor = as_factor(tensor->key);
    if (!factor) continue;
    if (const std::string other = text("{}.lora_{}.weight", factor->path, factor->is_b ? 'A' : 'B');
        !keys.contains(other)) {
      bad_file(*tensor->file, "tensor {} is missing", in_quotes(other));
    }
    if (tensor->shape.size() == 2 && (factor->is_b ? tensor->columns() : tensor->rows()) != rank) {
      bad_file(stored.config().file(), "it gives {} the rank {}, but tensor {} has shape {}",
               in_quotes(peft_name(factor->path)), rank, in_quotes(tensor->name), sizes_text(tensor->shape));
    }
  }
}

}  // namespace formats

namespace detail {

using namespace formats;

AdapterFiles::AdapterFiles(const Model& model, const std::filesystem::path& folder, const AdapterLayout& layout)
    : folder_(folder), stored_(open_adapter(folder, *model.spec, layout)) {}

void AdapterFiles::turn_to(const Model& model) { stored_->turn_to(*model.spec); }

std::vector<std::string> AdapterFiles::notes() { return notes_on_whole(*stored_); }

std::vector<DenseAdapterTensor> AdapterFiles::read_dense() {
  check_dense(*stored_);
  std::vector<DenseAdapterTensor> tensors;
  for (const AdapterTensor* stored : stored_->outside()) {
    if (is_in_prediction_layers(stored->key, stored_->model()->layers)) continue;
    const std::string name = without_adapter_name(peft_name(stored->key));
    const auto [rank, scale] = rank_and_scale_of(*stored, *stored_);
    const std::optional<LayerName> place = in_decoder(name);
    tensors.push_back({.key = std::string(stored->name),
                       .layer = place ? std::optional(place->layer) : std::nullopt,
                       .name = place ? joined({place->block, place->rest}) : name,
                       .values = values_of(*stored),
                       .rank = rank,
                       .scale = scale});
  }
  stored_->folder().check_unchanged();
  return tensors;
}

bool AdapterFiles::exceeds_lora_beside_experts() const {
  const auto exceeds = [](const AdapterTensor* tensor) {
    const std::string_view key = tensor->key;
    return !contains(key, ".experts.") &&
           (contains(key, "lora_magnitude_vector") || contains(key, "lora_B.bias") || !contains(key, "lora_"));
  };
  return std::ranges::any_of(stored_->blocks(),
                             [&](const auto& block) { return std::ranges::any_of(block.second, exceeds); });
}

std::string AdapterFiles::setting(const std::string& key) { return json_text(stored_->config().settings()[key]); }

bool AdapterFiles::targets(const std::string& path) {
  ConfigTargets& targets = stored_->config().targets();
  return targets.is_stated() && targets.selected_as(path, stored_->model());
}

bool AdapterFiles::flag(const std::string& key) {
  return key == "use_dora" ? stored_->config().uses_dora() : stored_->config().settings().flag(key);
}

}  // namespace detail
}  // namespace moiety
