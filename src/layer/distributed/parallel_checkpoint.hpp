// How ranks that have each read their own part of a layer make sure that they have read one checkpoint.
#pragma once

#include "formats/model/checkpoint_files.hpp"
#include "parallel/dispatch/placement.hpp"

namespace moiety {

/// Collective, straight after the ranks have agreed on their options. Throws a SharedError if their checkpoints differ.
///
/// Ranks that read the very same files have nothing to compare. Otherwise the ranks that share a copy divide this work:
/// to hash all bytes of the experts that are used from their copy or from the next, and a sample of every other expert.
/// So each byte in use is compared between two copies, and no copy is read for more than twice its use.
void compare_checkpoints(formats::CheckpointFiles& files, const Peers& peers, const Placement& placement, int threads);

}  // namespace moiety
