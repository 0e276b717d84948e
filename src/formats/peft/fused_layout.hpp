// How a fused pair, which adapts all experts in two matrices, packs them. Trainers differ in that, and a wrong guess
// gives a wrong result of the right shape. So the layout is taken only from what the files prove, or from an option.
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

/// The layout of `update`, which is one of the block's `updates`. Throws if the files do not tell.
FusedLayout fused_layout(const Update& update, std::span<const Update> updates, const AdapterConfig& config,
                         const ModelSpec& model, Notes& notes);

/// Whether gate and up alternate in the B of `update`, which holds both. It need not be a fused pair.
bool is_interleaved(const Update& update, const FusedLayout& layout, const AdapterConfig& config,
                    const ModelSpec& model);

}  // namespace moiety::formats
