// How a fused pair packs its experts. Writers differ, and where the files do not tell which one it was, the caller
// must.
#pragma once

#include <optional>
#include <span>

#include "formats/peft/pairing.hpp"

namespace moiety::formats {

struct FusedLayout {
  bool swapped = false;  // the update is (B A) transposed
  bool grouped = false;  // B's column for expert e and rank j is e r + j, where PEFT's is j E + e
};

/// Whether its shapes are the same in both orientations.
bool is_square(const Update& update);

/// `FusedLayout::grouped`. Nothing if the files do not tell, or would only with a model.
std::optional<bool> is_grouped(const Update& update, const AdapterConfig& config, const ModelSpec* model);

/// Of `update`, one of the block's `updates`. Throws if the files do not tell.
FusedLayout fused_layout(const Update& update, std::span<const Update> updates, const AdapterConfig& config,
                         const ModelSpec& model, Notes& notes);

/// Whether gate and up alternate in the B of `update`, which holds both. It need not be a fused pair.
bool is_interleaved(const Update& update, const FusedLayout& layout, const AdapterConfig& config,
                    const ModelSpec& model);

}  // namespace moiety::formats
