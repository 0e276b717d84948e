#include "formats/fused_layout.hpp"

#include <algorithm>

namespace moiety::formats {
namespace {

using Version = AdapterConfig::Version;

// Megatron-Bridge leaves no mark. It lists every parameter in full, and leaves out keys that PEFT always writes.
bool looks_like_megatron(const AdapterConfig& config) {
  return !config.peft_version() && !config.settings().is_explicit_null("layers_to_transform") &&
         !config.settings().has("layers_to_transform") && !config.target_parameters().empty() &&
         std::ranges::all_of(config.target_parameters(), [](const std::string& name) { return !!in_decoder(name); });
}

std::optional<bool> declared_grouped(const Update& update, const AdapterConfig& config) {
  const Json& record = config.settings()["unsloth_fused_expert_lora"];
  const Json& own = record["parameters"][std::string_view(update.name).substr(update.name.rfind('.') + 1)];
  const Settings details(record, config.file());
  if (details.string("lora_A_layout", "grouped_by_expert") != "grouped_by_expert") {
    details.reject("lora_A_layout", "grouped_by_expert");
  }
  for (const Settings& source : {Settings(own, config.file()), details, config.settings()}) {
    if (!source.has("lora_B_layout")) continue;
    const std::string order = source.string("lora_B_layout");
    if (order != "rank_major" && order != "grouped_by_expert") {
      source.reject("lora_B_layout", "rank_major or grouped_by_expert");
    }
    return order == "grouped_by_expert";
  }
  return std::nullopt;
}

bool infer_grouped(const Update& update, const AdapterConfig& config, const ModelSpec* model,
                   std::set<std::string>& notes) {
  if (const std::optional<bool> declared = declared_grouped(update, config)) return *declared;
  const bool megatron = looks_like_megatron(config);
  const bool unsloth = config.settings()["auto_mapping"]["unsloth_fixed"].is_set();
  const bool grouped = megatron || (unsloth && (model == nullptr || model->family->fused.unsloth_groups));
  const bool orders_agree = update.rank == 1 || update.rank == update.a->shape[0];
  if (orders_agree || (config.peft_version() && !unsloth)) return grouped;
  const std::string_view why = megatron           ? "the config looks like Megatron-Bridge's"
                               : !unsloth         ? "the config does not say what wrote it"
                               : model == nullptr ? "Unsloth wrote it without lora_B_layout (it depends on the family)"
                               : grouped          ? "Unsloth wrote it without lora_B_layout"
                                         : "Unsloth wrote it without lora_B_layout, and left this family to PEFT";
  notes.insert(text("assumed that the columns of fused lora_B are {}, since {}; the columns option overrides this",
                    grouped ? "grouped_by_expert" : "rank_major", why));
  return grouped;
}

bool is_square(const Update& update) { return update.a->shape[1] == update.b->shape[0]; }

bool shows_swapped(const Update& update, const ModelSpec& model) {
  const std::optional<MatrixShape> shape = model.shape_of(update.module);
  return shape && update.a->shape[1] == shape->out;
}

// What PEFT does with a parameter, which has changed twice.
bool peft_swaps(Version version, Parameter parameter) {
  if (version >= Version{0, 19, 1}) return parameter == Parameter::kInOut;
  if (version == Version{0, 19, 0}) return parameter != Parameter::kInOut;
  return parameter == Parameter::kOutIn;
}

bool assume_swapped(const Update& update, const AdapterConfig& config, const ModelSpec& model,
                    std::set<std::string>& notes) {
  const FamilyFused& family = model.family->fused;
  const std::optional<Version> recorded = config.peft_version();
  const Version version = recorded.value_or(Version{0, 17, 0});
  // The adapter does not record transformers' version. PEFT 0.18.1 was the first release of transformers 5's time.
  const bool on_four = version < Version{0, 18, 1};
  const bool megatron = looks_like_megatron(config);
  const bool swapped = megatron || peft_swaps(version, on_four ? family.in_transformers4 : family.in_transformers5);
  const std::string writer = megatron ? "Megatron-Bridge"
                                      : text("PEFT {}.{}.{}{} on transformers {}", version[0], version[1], version[2],
                                             recorded ? "" : " (no peft_version is given)", on_four ? 4 : 5);
  notes.insert(
      text("assumed the {} orientation for {}, which is square, as {} writes it; the orientation option "
           "overrides this",
           swapped ? "swapped" : "standard", describe(update.module), writer));
  return swapped;
}

bool infer_swapped(const Update& update, std::span<const Update> updates, const AdapterConfig& config,
                   const ModelSpec* model, const AdapterLayout& asked, std::set<std::string>& notes) {
  if (!is_square(update)) return model != nullptr && shows_swapped(update, *model);
  const auto telling = std::ranges::find_if(updates, [](const Update& it) { return it.fused && !is_square(it); });
  if (asked.orientation) {
    const bool swapped = asked.orientation == AdapterLayout::Orientation::kSwapped;
    if (model != nullptr && telling != updates.end() && shows_swapped(*telling, *model) != swapped) {
      notes.insert(text("took the orientation of {} from the option, though the shapes of {} show the other one",
                        describe(update.module), describe(telling->module)));
    }
    return swapped;
  }
  if (telling != updates.end()) return model != nullptr && shows_swapped(*telling, *model);
  if (model != nullptr) return assume_swapped(update, config, *model, notes);
  notes.insert(
      text("{} is square, so its orientation will be assumed from the PEFT version and the model's family; "
           "the orientation option overrides this",
           describe(update.module)));
  return false;
}

}  // namespace

FusedLayout fused_layout(const Update& update, std::span<const Update> updates, const AdapterConfig& config,
                         const ModelSpec* model, const AdapterLayout& asked, std::set<std::string>& notes) {
  return {.swapped = infer_swapped(update, updates, config, model, asked, notes),
          .grouped = asked.columns ? asked.columns == AdapterLayout::Columns::kGroupedByExpert
                                   : infer_grouped(update, config, model, notes)};
}

bool is_interleaved(const Update& update, const FusedLayout& layout, const AdapterConfig& config,
                    const ModelSpec& model, const AdapterLayout& asked, std::set<std::string>& notes) {
  const bool asked_interleaved = asked.gate_up == AdapterLayout::GateUp::kInterleaved;
  if (!model.family->fused.interleaved) {
    if (asked_interleaved) fail(ErrorCode::kInvalidArgument, "gate_up: this model does not interleave gate and up");
    return false;
  }
  if (asked.gate_up) return asked_interleaved;
  const auto assume = [&](bool interleaved, std::string_view what) {
    notes.insert(text("assumed that {}; the gate_up option overrides this", what));
    return interleaved;
  };
  if (!update.fused) {
    return assume(false, "gate_up_proj's lora_B holds gate and then up, not interleaved, as SGLang reads it");
  }
  if (layout.grouped && looks_like_megatron(config)) {
    return assume(false, "gate_up holds gate and then up, not interleaved, as Megatron-Bridge writes it");
  }
  if (layout.grouped && asked.columns) {
    return assume(true, "gate_up is interleaved, as in the model, though Megatron-Bridge writes gate and then up");
  }
  return true;
}

}  // namespace moiety::formats
