// Reports are built as JSON, and their text is drawn from that, so the two cannot disagree.
#pragma once

#include <filesystem>
#include <string>

#include "formats/io/file.hpp"
#include "formats/io/json.hpp"
#include "moiety/inspect.hpp"

namespace moiety::formats {

Report model_report(Folder& folder);
Report adapter_report(const std::filesystem::path& folder, const InspectOptions& options);

/// Both forms of a report: its JSON, printed, and the text that is drawn from it.
Report printed(const Json& report);

}  // namespace moiety::formats
