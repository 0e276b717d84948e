#pragma once

#include "core/fingerprint.hpp"
#include "formats/peft/adapter_views.hpp"

namespace moiety::formats {

/// Hashes every value and scale that an adapter has for a whole layer, for processes to compare. It hashes the views
/// and not the file, so processes that read one file with different layouts differ too.
Fingerprint fingerprint_of(const AdapterViews& views, int threads);

}  // namespace moiety::formats
