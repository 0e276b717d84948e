// How a fused pair packs its experts. Writers differ, and the files do not always tell.
#pragma once

#include <set>
#include <span>
#include <string>

#include "formats/stored_adapter.hpp"

namespace moiety::formats {

struct FusedLayout {
  bool swapped = false;  // the update is (B A) transposed
  bool grouped = false;  // B's column for expert e and rank j is e r + j, where PEFT's is j E + e
};

/// Of `update`, one of the block's `updates`. What had to be assumed is added to `notes`. Without a model only the
/// notes mean anything.
FusedLayout fused_layout(const Update& update, std::span<const Update> updates, const AdapterConfig& config,
                         const ModelSpec* model, const AdapterLayout& asked, std::set<std::string>& notes);

/// Whether gate and up alternate in the B of `update`, which holds both. It need not be a fused pair.
bool is_interleaved(const Update& update, const FusedLayout& layout, const AdapterConfig& config,
                    const ModelSpec& model, const AdapterLayout& asked, std::set<std::string>& notes);

}  // namespace moiety::formats
