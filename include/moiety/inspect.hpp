// What a folder holds, without loading it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "moiety/adapter.hpp"

namespace moiety {

/// For an adapter; a model's report needs neither.
struct InspectOptions {
  std::filesystem::path model;  ///< optional: the checkpoint that the adapter must fit
  AdapterLayout layout;
};

/// The same facts in two forms, each ending in a newline. docs/formats.md lists the keys.
struct Report {
  std::string json;
  std::string text;
};

/// Describes the checkpoint or the PEFT adapter in `folder`. What loading would refuse is part of the report; it throws
/// only where the folder cannot be described.
Report inspect(const std::filesystem::path& folder, const InspectOptions& options = {});

/// The weight files that `Layer::load` reads for layer `index`, relative to `folder` and sorted. Only config.json and
/// model.safetensors.index.json need be there; without an index the answer is model.safetensors.
std::vector<std::string> files_for_layer(const std::filesystem::path& folder, int index);

}  // namespace moiety
