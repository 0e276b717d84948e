// Reports are built as JSON, and their text is drawn from that, so the two cannot disagree.
#pragma once

#include <filesystem>
#include <string>

#include "formats/io/json.hpp"
#include "formats/model/stored_model.hpp"
#include "moiety/inspect.hpp"

namespace moiety::formats {

/// What a caller that has built the whole model says of an adapter.
struct Findings {
  std::optional<std::string> refusal;
  std::vector<std::string> notes;
};

Report model_report(StoredModel& stored);
Report adapter_report(const std::filesystem::path& folder, const std::optional<ModelSpec>& model,
                      const AdapterLayout& layout, const Findings& findings = {});

/// Both forms of a report: its JSON, printed, and the text that is drawn from it.
Report printed(const Json& report);

}  // namespace moiety::formats
