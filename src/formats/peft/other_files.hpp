// The files in an adapter's folder that are not read. Factors in one of them would be lost without a word.
#pragma once

#include "formats/peft/stored_adapter.hpp"

namespace moiety::formats {

/// Throws if one has a factor that the adapter lacks. A file that only repeats the adapter's names is another version
/// of it, such as a backup or a moving average.
void refuse_other_factors(const StoredAdapter& stored);

/// About pickles whose names speak of an adapter, but whose contents show no factors.
void note_other_pickles(const StoredAdapter& stored, Notes& notes);

}  // namespace moiety::formats
