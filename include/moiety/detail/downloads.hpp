// Not public. What the Python package asks of a folder whose weights it has yet to download.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace moiety::detail {

/// Throws if no layer of this checkpoint could be loaded, whatever its weights are.
void check_model_config(const std::filesystem::path& folder);
/// The files that `stem`.safetensors.index.json names, sorted.
std::vector<std::string> shards_of(const std::filesystem::path& folder, const std::string& stem);

}  // namespace moiety::detail
