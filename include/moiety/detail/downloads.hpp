// Not public. What the Python package asks of a folder whose weights it has yet to download.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace moiety::detail {

/// What the adapter's config names as its base model; empty for nothing.
std::string base_model_of(const std::filesystem::path& adapter);
/// The files that `stem`.safetensors.index.json names, sorted.
std::vector<std::string> shards_of(const std::filesystem::path& folder, const std::string& stem);

}  // namespace moiety::detail
