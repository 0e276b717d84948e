#pragma once

#include "core/fingerprint.hpp"
#include "formats/peft/adapter_views.hpp"

namespace moiety::formats {

/// Of every value and scale that an adapter has for a whole layer, as its layout was understood.
Fingerprint fingerprint_of(const AdapterViews& views, int threads);

}  // namespace moiety::formats
