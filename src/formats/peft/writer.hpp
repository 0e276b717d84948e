// What an adapter's config shows of the program that packed its fused factors.
#pragma once

#include <optional>

#include "formats/model/families.hpp"
#include "formats/peft/adapter_config.hpp"

namespace moiety::formats {

/// Whether PEFT saved the config, alone or inside a trainer.
bool is_by_peft(const AdapterConfig& config);
/// Whether Unsloth saved it, or an earlier save that this one continues.
bool has_unsloth_mark(const AdapterConfig& config);
/// Megatron-Bridge leaves no mark, so this is also true of some configs that are written by hand.
bool may_be_by_megatron(const AdapterConfig& config);

/// Whether the update is (B A) transposed. Nothing unless all writers that could have saved this config agree.
std::optional<bool> writer_swaps(const AdapterConfig& config, const FamilyFused& family);
/// Whether the writer may have wrapped down first, which puts it under "base_layer" in the place of up.
bool may_wrap_down_first(const AdapterConfig& config);

}  // namespace moiety::formats
