#include "adapters/swap_lock.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "moiety/graph.hpp"

namespace moiety {
namespace {

thread_local const SwapLock::Reading* innermost = nullptr;

// A graph's launch does not say which layers it runs, so all launches hold one process-wide lock shared. A change of a
// layer that has ever been captured holds it alone.
FairSharedMutex& graph_launches() {
  return *process_wide([] { return RenewedInChild<FairSharedMutex>(); });
}

}  // namespace

void FairSharedMutex::lock() {
  const std::lock_guard turn(turnstile_);
  mutex_.lock();
}

void FairSharedMutex::lock_shared() {
  const std::lock_guard turn(turnstile_);
  mutex_.lock_shared();
}

SwapLock::Reading::Reading(SwapLock& lock, Stream stream)
    : lock_(lock), outer_(innermost), generation_(fork_generation()) {
  lock.refuse_reentry();
  std::shared_lock reading(*lock.mutex_);
  if (lock.device_.kind == DeviceKind::kCuda) lock.note_forward(stream);
  reading.release();
  innermost = this;
}

SwapLock::Reading::~Reading() {
  innermost = outer_;
  // If a hook has forked and this is the child, its lock was made anew, and is not held.
  if (generation_ == fork_generation()) lock_.mutex_->unlock_shared();
}

void SwapLock::note_forward(Stream stream) {
  if (runtime_.is_capturing(stream)) {
    captured_ = true;
    if (auto kept = owner.lock()) runtime_.keep_for_graph(std::move(kept), stream);
    return;
  }
  const void* earlier = only_stream_.exchange(identity_of(stream));
  if (earlier != this && earlier != identity_of(stream)) several_streams_ = true;
}

bool SwapLock::has_forwards_outside(Stream stream) const {
  return captured_ || several_streams_ || (only_stream_ != this && only_stream_ != identity_of(stream));
}

void SwapLock::drain() const {
  if (captured_ || only_stream_ != this) runtime_.synchronize_all();
}

SwapLock::Changing::Changing(std::span<const Turn> turns) {
  turns_.assign(turns.begin(), turns.end());
  std::ranges::sort(turns_, {}, &Turn::lock);  // all changes lock in the same order, so they cannot deadlock
  for (const Turn& turn : turns_) {
    turn.lock->refuse_reentry();
    locks_.emplace_back(*turn.lock->mutex_);
  }
  // A change that is being captured runs only at a replay, so there is nothing to wait for, and a capture forbids
  // waiting. Its graph uses the layer, though, as that of a forward does.
  const auto is_captured = [](const Turn& turn) { return turn.lock->runtime_.is_capturing(turn.stream); };
  for (const Turn& turn : turns_) {
    if (is_captured(turn)) turn.lock->note_forward(turn.stream);
  }
  std::erase_if(turns_, is_captured);
  if (std::ranges::any_of(turns_, [](const Turn& turn) { return turn.lock->captured_.load(); })) {
    locks_.emplace_back(graph_launches());
  }
  // The other streams that ran a forward may have been destroyed since, so this waits for the whole device.
  ShortList<Device> drained;
  for (const auto& [lock, stream] : turns_) {
    if (!lock->has_forwards_outside(stream) || std::ranges::count(drained, lock->device_) > 0) continue;
    lock->drain();
    drained.push_back(lock->device_);
  }
}

SwapLock::Changing::~Changing() {
  for (const auto& [lock, stream] : turns_) {
    try {
      lock->runtime_.synchronize(stream);
      lock->only_stream_ = lock;
      lock->several_streams_ = false;
    } catch (const Error&) {
      // The device has failed, and every later call says so.
    }
  }
}

void SwapLock::refuse_reentry() const {
  for (const Reading* reading = innermost; reading != nullptr; reading = reading->outer_) {
    if (&reading->lock_ == this) {
      fail(ErrorCode::kInvalidArgument, "a hook or a back end cannot run or change the layer that is calling it");
    }
  }
}

void launch_graph(const std::function<void()>& launch) {
  const std::shared_lock between_changes(graph_launches());
  launch();
}

void launch_graph(void* executable, Stream stream) {
  launch_graph([&] { launch_cuda_graph(executable, stream); });
}

}  // namespace moiety
