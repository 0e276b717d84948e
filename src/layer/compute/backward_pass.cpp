#include "layer/compute/backward_pass.hpp"

namespace moiety {

void require_backward(const std::optional<std::string>& why_not) {
  if (why_not) fail(ErrorCode::kUnsupported, "this layer has no backward pass, as {}", *why_not);
}

detail::ForwardStamp stamp_of(const LayerState& state, std::int64_t tokens, std::uint64_t form) {
  const AdapterPool::Impl::Mark mark = state.pool.mark();
  return {.layer = state.identity,
          .weight_changes = state.weight_changes,
          .pool_changes = mark.changes,
          .adapters = mark.adapters,
          .tokens = tokens,
          .form = form};
}

void check_stamp(const LayerState& state, const detail::ForwardStamp& stamp, std::int64_t tokens, std::uint64_t form) {
  if (stamp.layer != state.identity) fail(ErrorCode::kInvalidArgument, "saved: no forward of this layer made it");
  if (stamp.tokens != tokens) {
    fail(ErrorCode::kInvalidArgument, "input: it has {} tokens, and the forward had {}", tokens, stamp.tokens);
  }
  if (stamp.form != form) {
    fail(ErrorCode::kInvalidArgument, "the batch must have a replay and router_logits just if the forward's had them");
  }
}

}  // namespace moiety
