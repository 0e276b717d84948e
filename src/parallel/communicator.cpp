#include "moiety/communicator.hpp"

#include <vector>

#include "core/group_state.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

constexpr Communicator::Ticket kNothingToWaitFor = -1;

std::vector<Message> not_empty(std::span<const Message> messages, int size) {
  std::vector<Message> kept;
  for (const Message& message : messages) {
    if (message.peer < 0 || message.peer >= size) {
      fail(ErrorCode::kInvalidArgument, "peer: expected 0 to {}, got {}", size - 1, message.peer);
    }
    if (message.bytes > 0) kept.push_back(message);
  }
  return kept;
}

}  // namespace

Communicator::Communicator(int rank, int size, Device device) : rank_(rank), size_(size), device_(device) {
  if (rank < 0 || rank >= size) fail(ErrorCode::kInvalidArgument, "rank: a group of {} has no rank {}", size, rank);
}

// Any failure aborts the communicator for good. The ranks are then out of step, and a later message could be taken for
// an earlier one.
template <class Step>
auto Communicator::guarded(Step step) {
  try {
    check();
    return step();
  } catch (const std::exception& error) {
    abort(error.what());
    // If the cause is that the ranks differ, `check` throws with that, which says more than the transport's error.
    if (detail::GroupState::of(*this)->halt()) check();
    throw;
  }
}

Communicator::Ticket Communicator::start_exchange(std::span<const Message> sends, std::span<const Message> receives,
                                                  Stream stream) {
  const std::vector<Message> outgoing = not_empty(sends, size_);
  const std::vector<Message> incoming = not_empty(receives, size_);
  return guarded([&] {
    return outgoing.empty() && incoming.empty() ? kNothingToWaitFor : on_exchange(outgoing, incoming, stream);
  });
}

Communicator::Ticket Communicator::start_all_reduce(const TensorView& values, Stream stream) {
  if (!is_float(values.dtype) || values.device != device_ || !values.is_contiguous()) {
    fail(ErrorCode::kInvalidArgument, "values: expected contiguous floats on {}", device_.name());
  }
  return guarded(
      [&] { return values.elements() == 0 || size_ == 1 ? kNothingToWaitFor : on_all_reduce(values, stream); });
}

void Communicator::wait(Ticket ticket, Stream stream) {
  guarded([&] {
    if (ticket != kNothingToWaitFor) on_wait(ticket, stream);
  });
}

void Communicator::abort(const std::string& reason) noexcept {
  {
    const std::lock_guard lock(failure_mutex_);
    if (!failure_.empty()) return;
    failure_ = reason.empty() ? "it was aborted" : reason;
  }
  on_abort();
}

void Communicator::check() const {
  const std::lock_guard lock(failure_mutex_);
  const std::optional<Verdict> halt = state_ == nullptr ? std::nullopt : state_->halt();
  if (failure_.empty() && !halt) return;
  const bool differ = halt && (halt->topic != Topic::kLostHeader || failure_.empty());
  fail(ErrorCode::kCommunication, "rank {} of {}: its communicator has failed, and cannot be used again: {}", rank_,
       size_, differ ? describe(*halt) : failure_);
}

}  // namespace moiety
