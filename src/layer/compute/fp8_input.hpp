// An input that arrives as FP8. It is widened on the host for hooks, and for back ends that read only floats.
#pragma once

#include <cstddef>
#include <cstdint>

#include "moiety/batch.hpp"

namespace moiety {

/// Checks `batch.input_scales` against the input and any slabs, whose shapes are already checked.
void check_input_scales(const Batch& batch);

/// The workspace that a widened input takes, a multiple of the workspace's alignment.
std::size_t widened_input_bytes(std::int64_t tokens, std::int64_t hidden);

/// The same checked batch, with an input of f32 that it writes to `memory`.
Batch with_widened_input(const Batch& batch, void* memory);

}  // namespace moiety
