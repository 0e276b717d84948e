#include "formats/peft/fused_layout.hpp"

#include <algorithm>

#include "formats/peft/writer.hpp"

namespace moiety::formats {
namespace {

// Unsloth declares the order of B's columns at the top of the config, and keeps a copy in auto_mapping, which PEFT's
// own saves preserve.
std::optional<bool> declared_grouped(const Update& update, const Settings& owner) {
  const Settings details = owner.section("unsloth_fused_expert_lora");
  const Settings own = details.section("parameters").section(update.name.substr(update.name.rfind('.') + 1));
  if (details.string("lora_A_layout", "grouped_by_expert") != "grouped_by_expert") {
    details.reject("lora_A_layout", "grouped_by_expert");
  }
  for (const Settings& source : {own, details, owner}) {
    if (!source.has("lora_B_layout")) continue;
    const std::string order = source.string("lora_B_layout");
    if (order != "rank_major" && order != "grouped_by_expert") {
      source.reject("lora_B_layout", "rank_major or grouped_by_expert");
    }
    return order == "grouped_by_expert";
  }
  return std::nullopt;
}

bool shows_swapped(const Update& update, const ModelSpec& model) {
  const std::optional<MatrixShape> shape = model.shape_of(update.module);
  return shape && update.a->shape[1] == shape->out;
}

// The shapes show the orientation unless the matrix is square. Then the option decides, or another fused pair of the
// block, or what the config shows of its writer.
bool is_swapped(const Update& update, std::span<const Update> updates, const AdapterConfig& config,
                const ModelSpec& model, Notes& notes) {
  if (!is_square(update)) return shows_swapped(update, model);
  const auto telling = std::ranges::find_if(updates, [](const Update& it) { return it.fused && !is_square(it); });
  if (config.layout().orientation) {
    const bool swapped = config.layout().orientation == AdapterLayout::Orientation::kSwapped;
    if (telling != updates.end() && shows_swapped(*telling, model) != swapped) {
      notes.insert(text("took the orientation of {} from the option, though the shapes of {} show the other one",
                        describe(update.module), describe(telling->module)));
    }
    return swapped;
  }
  if (telling != updates.end()) return shows_swapped(*telling, model);
  if (const std::optional<bool> swapped = writer_swaps(config, model.family->fused)) return *swapped;
  config.ask_for("orientation", "'standard' or 'swapped'",
                 text("{} is square, and the versions of PEFT and transformers that could have written this config "
                      "transpose it differently",
                      describe(update.module)));
}

}  // namespace

bool is_square(const Update& update) { return update.a->shape[1] == update.b->shape[0]; }

std::optional<bool> is_grouped(const Update& update, const AdapterConfig& config, const ModelSpec* model) {
  if (config.layout().columns) return config.layout().columns == AdapterLayout::Columns::kGroupedByExpert;
  if (const std::int64_t columns = update.b->columns_per_expert; columns > 0) {
    if (columns == update.rank) return true;
    bad_file(*update.b->file, "tensor {} has {} columns for each expert, but the rank is {}", in_quotes(update.b->name),
             columns, update.rank);
  }
  for (const Settings& owner : {config.settings(), config.settings().section("auto_mapping")}) {
    if (const std::optional<bool> declared = declared_grouped(update, owner)) return declared;
  }
  const bool orders_agree = update.rank == 1 || update.rank == update.a->shape[0];
  const bool by_unsloths_code = has_unsloth_mark(config) && (model == nullptr || model->family->fused.unsloth_groups);
  if (!orders_agree && (by_unsloths_code || may_be_by_megatron(config))) return std::nullopt;
  return false;
}

FusedLayout fused_layout(const Update& update, std::span<const Update> updates, const AdapterConfig& config,
                         const ModelSpec& model, Notes& notes) {
  const std::optional<bool> grouped = is_grouped(update, config, &model);
  if (!grouped) {
    config.ask_for("columns", "'grouped_by_expert' or 'rank_major'",
                   has_unsloth_mark(config)
                       ? "it has Unsloth's mark and no lora_B_layout. Unsloth's own training grouped the columns of "
                         "fused lora_B by expert, but the mark stays on an adapter that PEFT has trained"
                       : "it looks like Megatron-Bridge's, which groups the columns of fused lora_B by expert, but a "
                         "config that is written for PEFT can look the same");
  }
  return {.swapped = is_swapped(update, updates, config, model, notes), .grouped = *grouped};
}

bool is_interleaved(const Update& update, const FusedLayout& layout, const AdapterConfig& config,
                    const ModelSpec& model) {
  const bool asked_interleaved = config.layout().gate_up == AdapterLayout::GateUp::kInterleaved;
  if (!model.family->fused.interleaved) {
    if (!asked_interleaved) return false;
    fail(ErrorCode::kInvalidArgument, "{}: gate_up: this model does not interleave gate and up",
         config.file().string());
  }
  if (config.layout().gate_up) return asked_interleaved;
  if (update.b->convention.in_model_order) return true;
  // PEFT adapts the model's own parameter, and SGLang defines its stacks as gate and then up.
  if (update.fused && (is_by_peft(config) || !(layout.grouped || may_be_by_megatron(config)))) return true;
  if (update.a->shape.size() == 3 || update.b->shape.size() == 3) return false;
  if (!update.fused && config.side_files().by_swift) return false;  // it exports Megatron's matrices as they are
  config.ask_for("gate_up", "'interleaved' or 'halves'",
                 "the model interleaves gate and up, but Megatron-Bridge and SGLang hold gate and then up in lora_B");
}

}  // namespace moiety::formats
