// Signs that an adapter which loads is not the one that the caller wanted.
#pragma once

#include "formats/peft/stored_adapter.hpp"

namespace moiety::formats {

/// About the adapter as a whole: its alpha, its base model, and the layers that it lacks.
void note_doubts(StoredAdapter& stored, Notes& notes);

/// About projections of the routed experts that the config targets in this layer, and that `updates` lack.
void note_lost_projections(StoredAdapter& stored, int layer, std::span<const Update> updates, Notes& notes);

}  // namespace moiety::formats
