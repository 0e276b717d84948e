// Reports are built as JSON, and their text is drawn from that, so the two cannot disagree.
#pragma once

#include <filesystem>
#include <string>

#include "formats/io/file.hpp"
#include "formats/io/json.hpp"
#include "moiety/inspect.hpp"

namespace moiety::formats {

Json model_report(Folder& folder);
Json adapter_report(const std::filesystem::path& folder, const InspectOptions& options);

std::string report_text(const Json& report);

}  // namespace moiety::formats
