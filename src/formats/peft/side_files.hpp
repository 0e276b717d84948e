// What trainers record beside adapter_config.json, and leave out of it.
#pragma once

#include <optional>
#include <string_view>

#include "formats/io/file.hpp"

namespace moiety::formats {

/// KTransformers keeps the experts' factors here, beside an ordinary adapter for the rest of the model.
inline constexpr std::string_view kKTransformersFile = "fused_expert_lora.safetensors";
/// These hold more of an adapter's tensors: that one, KTransformers' added experts, and the vision tower that ms-swift
/// trains in full. python/moiety/_files.py downloads them from a hub, and the files that `read_side_files` opens.
inline constexpr std::string_view kFurtherTensorFiles[] = {kKTransformersFile, "lora_experts.safetensors",
                                                           "vit.safetensors"};

struct RankAndScale {
  std::int64_t rank = 0;  // for each expert
  double scale = 0;
};

struct SideFiles {
  bool by_automodel = false;
  bool by_swift = false;
  bool experts_share_rank = false;            // a routed expert's rank is r over the experts for each token
  std::optional<bool> swapped;                // the orientation of fused pairs
  std::optional<RankAndScale> ktransformers;  // of the factors in its own file
};

SideFiles read_side_files(Folder& folder);

}  // namespace moiety::formats
