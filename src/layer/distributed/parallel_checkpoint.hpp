// How ranks that have each read their own part of a layer make sure that they have read one checkpoint.
#pragma once

#include "formats/model/checkpoint_files.hpp"
#include "parallel/dispatch/placement.hpp"

namespace moiety {

/// It is collective, and comes straight after the ranks have agreed on their options. Throws a SharedError if their
/// checkpoints differ.
///
/// Ranks that read the very same files have nothing to compare. Otherwise the distinct copies of the checkpoint form a
/// ring. The ranks that read one copy divide this work among them: to hash in full each expert that is loaded from
/// their copy or from the next in the ring, and to hash a sample of every expert. So every byte that is in use is
/// compared between two copies, and the work does not grow with the number of copies.
void compare_checkpoints(formats::CheckpointFiles& files, const Peers& peers, const Placement& placement, int threads);

}  // namespace moiety
