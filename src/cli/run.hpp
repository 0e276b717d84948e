// `moiety run`.
#pragma once

#include <filesystem>
#include <iosfwd>
#include <vector>

#include "moiety/layer.hpp"

namespace moiety::cli {

struct RunRequest {
  std::filesystem::path model;
  int layer = 0;
  std::vector<std::filesystem::path> adapters;
  std::filesystem::path input;
  std::filesystem::path output;
  LoadOptions options;
  AdapterLayout layout;
};

/// If it throws, a file that was at `request.output` is as it was.
void run(const RunRequest& request, std::ostream& notes);

}  // namespace moiety::cli
