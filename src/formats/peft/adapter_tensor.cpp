#include "formats/peft/adapter_tensor.hpp"

#include <algorithm>

namespace moiety::formats {
namespace {

constexpr std::string_view kTorchWrappers[] = {"._checkpoint_wrapped_module", "._fsdp_wrapped_module", "._orig_mod"};

// A run of a name's parts. In `theirs`, # stands for an expert's number, which moves to the # of `pefts`.
struct Renaming {
  std::string_view theirs;
  std::string_view pefts;
  std::optional<Convention> convention;
  std::string_view family;  // empty for all
};

constexpr Convention kModelOrder{.in_model_order = true};
constexpr Convention kAutomodel{.transposed = true, .in_model_order = true, .always_applies = true};

// They apply in this order, to a name with a dot at each end.
constexpr Renaming kRenamings[] = {
    // A raw state dict.
    {".lora_A.default.", ".lora_A."},
    {".lora_B.default.", ".lora_B."},
    // Tinker.
    {".unembed_tokens.", ".lm_head."},
    {.theirs = ".attn.", .pefts = ".self_attn.", .family = "gpt_oss"},
    // Unsloth's 4-bit gpt-oss, which has a Linear for each expert.
    {".experts.gate_up_projs.#.", ".experts.#.gate_up_proj.", kModelOrder},
    {".experts.down_projs.#.", ".experts.#.down_proj."},
    // NeMo Automodel's own parameters, which it saves for the families that it cannot convert.
    {".experts.lora_gate_and_up_A.", ".experts.gate_up_proj.lora_A.weight.", kAutomodel},
    {".experts.lora_gate_and_up_B.", ".experts.gate_up_proj.lora_B.weight.", kAutomodel},
    {".experts.lora_down_A.", ".experts.down_proj.lora_A.weight.", kAutomodel},
    {".experts.lora_down_B.", ".experts.down_proj.lora_B.weight.", kAutomodel},
    // mlx-lm.
    {".switch_mlp.fc1.", ".experts.up_proj."},
    {".switch_mlp.fc2.", ".experts.down_proj."},
    {".switch_mlp.", ".experts."},
    {".experts.switch_glu.", ".experts."},
    {".embed_tokens.lora_a.", ".embed_tokens.lora_embedding_A."},
    {".embed_tokens.lora_b.", ".embed_tokens.lora_embedding_B."},
    {".lora_a.", ".lora_A.weight."},
    {".lora_b.", ".lora_B.weight."},
    {".m.", ".lora_magnitude_vector."},
};

// Returns whether the name has that run of parts.
bool rename(std::string& name, const Renaming& renaming) {
  const std::string_view before_number = renaming.theirs.substr(0, renaming.theirs.find('#'));
  const std::size_t at = name.find(before_number);
  if (at == name.npos) return false;
  std::size_t end = at + before_number.size();
  std::string replacement(renaming.pefts);
  if (before_number != renaming.theirs) {
    const std::string number = name.substr(end, name.find('.', end) - end);
    if (!as_number(number)) return false;
    replacement.replace(replacement.find('#'), 1, number);
    end += number.size() + 1;
  }
  name.replace(at, end - at, replacement);
  return true;
}

bool is_of_all_experts(std::string_view key) {
  constexpr std::string_view kExperts = ".experts.";
  if (!contains(key, kExperts)) return false;
  key.remove_prefix(key.find(kExperts) + kExperts.size());
  return !as_number(key.substr(0, key.find('.')));
}

// mlx-lm transposes single matrices, and not stacks. Its first versions kept the stack of A as [E r, in].
void orient_mlx_factor(AdapterTensor& tensor, std::int64_t rank) {
  if (tensor.shape.size() != 2) return;
  if (!is_of_all_experts(tensor.key)) {
    tensor.convention.transposed = true;
  } else if (tensor.name.ends_with(".lora_a") && tensor.shape[0] % rank == 0) {
    tensor.shape = {tensor.shape[0] / rank, rank, tensor.shape[1]};
  }
}

std::string_view module_of(std::string_view name) {
  constexpr std::string_view kInnerWrapper = ".base_layer";
  name = peft_name(name);
  name = name.substr(0, name.find(".lora_"));
  return name.ends_with(kInnerWrapper) ? name.substr(0, name.size() - kInnerWrapper.size()) : name;
}

}  // namespace

TensorView AdapterTensor::oriented(const TensorView& view) const {
  return convention.transposed ? view.transpose(view.ndim - 2, view.ndim - 1) : view;
}

std::string AdapterTensor::as_written(std::string_view target) const {
  const std::string_view module = module_of(key);
  if (!target.starts_with(module)) return std::string(target);
  return text("{}{}", module_of(name), target.substr(module.size()));
}

std::optional<AdapterTensor> translate(const StoredTensor& tensor, std::int64_t rank, const ModelSpec* model) {
  // Tinker gives ungated experts an empty third projection.
  if (tensor.bytes == 0 && contains(tensor.name, ".experts.w3.lora_")) return std::nullopt;
  if (model != nullptr && contains(model->family->name, "gemma") && contains(tensor.name, ".experts.lora_down_")) {
    unsupported(*tensor.file,
                "tensor {} is not supported: NeMo Automodel folds Gemma's per_expert_scale into down, so its update is "
                "not for the checkpoint's own weights",
                in_quotes(tensor.name));
  }
  AdapterTensor result{tensor};
  std::string dotted = without_torch_wrappers(text(".{}.", tensor.name));
  for (const Renaming& renaming : kRenamings) {
    if (!renaming.family.empty() && (model == nullptr || model->family->name != renaming.family)) continue;
    if (rename(dotted, renaming) && renaming.convention) result.convention = *renaming.convention;
  }
  result.key = dotted.size() < 2 ? "" : dotted.substr(1, dotted.size() - 2);
  result.convention.transposed &= tensor.shape.size() >= 2;
  if (tensor.name.ends_with(".lora_a") || tensor.name.ends_with(".lora_b")) orient_mlx_factor(result, rank);
  const bool is_fused_b =
      result.key.ends_with(".experts.lora_B.weight") || result.key.ends_with(".experts.base_layer.lora_B.weight");
  if (is_fused_b && tensor.is_float() && tensor.shape.size() == 3) {
    result.columns_per_expert = tensor.shape[2];
    result.shape = {tensor.shape[0], tensor.shape[1] * tensor.shape[2]};
  }
  return result;
}

std::string without_torch_wrappers(std::string_view name) {
  std::string result;
  for (std::size_t at = name.find("._"); at != name.npos; at = name.find("._")) {
    const auto* wrapper =
        std::ranges::find_if(kTorchWrappers, [&](auto it) { return name.substr(at).starts_with(it); });
    const bool found = wrapper != std::end(kTorchWrappers);
    result += name.substr(0, found ? at : at + 1);
    if (found && result.ends_with('\\')) result.pop_back();  // a pattern escapes the dot
    name.remove_prefix(at + (found ? wrapper->size() : 1));
  }
  return result.append(name);
}

}  // namespace moiety::formats
