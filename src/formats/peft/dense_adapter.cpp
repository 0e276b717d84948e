// The part of an adapter that lies outside the MoE blocks, and that PEFT runs.
#include "formats/formats.hpp"
#include "formats/peft/stored_adapter.hpp"
#include "moiety/detail/adapter_files.hpp"

namespace moiety::detail {

using namespace formats;

namespace {

RawTensor values_of(const AdapterTensor& tensor) {
  if (!tensor.convention.transposed || tensor.shape.size() != 2) return tensor.read_raw(DType::kF32);
  const StoredView view = tensor.float_view().transpose(0, 1);
  const Tensor bytes(DType::kU8, {}, {tensor.bytes});
  view.copy_to(TensorView::contiguous(bytes.view().data, view.dtype, {}, {tensor.rows(), tensor.columns()}));
  return {tensor.dtype, {tensor.rows(), tensor.columns()}, bytes};
}

}  // namespace

std::vector<std::string> AdapterFiles::notes() { return notes_on_whole(*stored_); }

std::vector<DenseAdapterTensor> AdapterFiles::read_dense() {
  AdapterConfig& config = stored_->config();
  const ModelSpec& model = *stored_->model();
  std::vector<DenseAdapterTensor> tensors;
  for (const AdapterTensor* stored : stored_->outside()) {
    if (is_in_prediction_layers(stored->key, model.layers)) continue;
    config.refuse_changed_base();
    const std::string name = without_adapter_name(peft_name(stored->key));
    DenseAdapterTensor& tensor = tensors.emplace_back(
        DenseAdapterTensor{.key = std::string(stored->name), .name = name, .values = values_of(*stored)});
    if (const std::optional<LayerName> place = in_decoder(name)) {
      tensor.layer = place->layer;
      tensor.name = text("{}.{}", place->block, place->rest);
    }
    if (name.find(".lora_") == name.npos) continue;
    const std::string module = name.substr(0, name.find(".lora_"));
    // PEFT adapts a head that is tied to the embeddings with them, and does not list it.
    if (!module.ends_with("lm_head") || !flag("ensure_weight_tying")) stored_->require_targeted(module, *stored);
    const std::string parameter = module + ".weight";
    const RankAndScale found =
        config.rank_and_scale(config.targets().has_parameter(parameter) ? parameter : module, *stored, &model);
    tensor.rank = found.rank;
    tensor.scale = found.scale;
  }
  stored_->folder().check_unchanged();
  return tensors;
}

bool AdapterFiles::targets(const std::string& path) {
  ConfigTargets& targets = stored_->config().targets();
  return targets.is_stated() && targets.selected_as(path, stored_->model());
}

bool AdapterFiles::flag(const std::string& key) {
  return key == "use_dora" ? stored_->config().uses_dora() : stored_->config().settings().flag(key);
}

}  // namespace moiety::detail
