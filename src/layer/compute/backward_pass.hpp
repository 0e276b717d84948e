// What the backward passes of `Experts`, `Layer` and `Linear` share: finding that the layer is as the forward left it,
// and cutting the batch to fit `max_workspace_bytes`.
#pragma once

#include <algorithm>
#include <optional>
#include <string>

#include "core/text.hpp"
#include "layer/checks/backward_checks.hpp"
#include "layer/checks/call_checks.hpp"
#include "layer/compute/backward_step.hpp"

namespace moiety {

/// Throws if there is a reason.
void require_backward(const std::optional<std::string>& why_not);

/// The layer's state now. `form` has a bit for each optional part of the batch on which the saved values depend.
detail::ForwardStamp stamp_of(const LayerState& state, std::int64_t tokens, std::uint64_t form = 0);
/// Throws unless a forward of this layer, with that form, made `stamp`.
void check_stamp(const LayerState& state, const detail::ForwardStamp& stamp, std::int64_t tokens, std::uint64_t form);

/// Runs the steps of one layer's backward over a batch. `BytesFor` gives the workspace that they need for so many
/// tokens, and does not fall.
template <class BytesFor>
class BackwardPass {
 public:
  BackwardPass(const LayerState& state, const BuiltinBackend& backend, int top_k, BytesFor bytes_for)
      : state_(state), backend_(backend), top_k_(top_k), bytes_for_(bytes_for) {}

  /// What to ask the caller for.
  std::size_t workspace_bytes(std::int64_t tokens) const { return with_room_to_align(needed_bytes(tokens)); }

  /// The tensors are checked. It calls check_ids() if the host can read them, and then run(chunk, the chunk as a batch,
  /// context) for each chunk.
  template <class CheckIds, class Run>
  void run(const Saved& saved, const Batch& batch, BackwardContext context, CheckIds check_ids, Run run) const {
    const std::int64_t tokens = batch.input.shape[0];
    context.workspace = align_workspace(context.workspace, needed_bytes(tokens), tokens, "backward_workspace_bytes");
    const SwapLock::Reading no_swaps(state_.forwards, context.stream);
    state_.check_unchanged_since(saved.stamp);
    check_adapter_gradients(state_.pool, context.adapters);
    state_.throw_faults();
    if (state_.on_host()) check_ids();
    if (tokens == 0) return clear_factors(context);
    if (fits(tokens)) return run(Chunk{0, tokens}, batch, context);

    const Workspace whole = context.workspace;
    const std::int64_t length = chunk_length(tokens, whole.bytes, [&](auto count) { return chunk_bytes(count); });
    for (std::int64_t first = 0; first < tokens; first += length) {
      const Chunk chunk{first, std::min(length, tokens - first)};
      Arena arena(whole.data);
      ExpandedIds expanded = take_expanded_ids(arena, length, top_k_, 0, false);
      const Batch piece = chunk_of(batch, chunk, 0, expanded);
      if (expanded.adapter_ids != nullptr) {
        backend_.expand_ids(expanded, state_.device(), state_.faults(), context.stream);
      }
      context.workspace = after(whole, arena.used());
      context.accumulates = first > 0;
      run(chunk, piece, context);
    }
  }

 private:
  std::size_t cap() const { return state_.max_workspace_bytes / Arena::kAlignment * Arena::kAlignment; }
  bool fits(std::int64_t tokens) const {
    return state_.max_workspace_bytes == 0 || with_room_to_align(bytes_for_(tokens)) <= cap();
  }
  std::size_t chunk_bytes(std::int64_t tokens) const {
    Arena arena;
    take_expanded_ids(arena, tokens, top_k_, 0, false);
    return arena.used() + bytes_for_(tokens);
  }

  std::size_t needed_bytes(std::int64_t tokens) const {
    check_tokens(tokens, top_k_);
    if (tokens == 0) return 0;
    if (fits(tokens)) return bytes_for_(tokens);
    const std::size_t least = round_up(with_room_to_align(chunk_bytes(1)), Arena::kAlignment);
    if (least > cap()) {
      fail(ErrorCode::kInvalidArgument, "max_workspace_bytes: it is {}, and even in chunks a backward pass needs {}",
           state_.max_workspace_bytes, least);
    }
    return cap() - Arena::kAlignment;
  }

  static void clear_factors(const BackwardContext& context) {
    for (int target = 0; target < kTargets; ++target) clear_unreached(context, static_cast<Target>(target));
  }

  const LayerState& state_;
  const BuiltinBackend& backend_;
  int top_k_;
  BytesFor bytes_for_;
};

}  // namespace moiety
