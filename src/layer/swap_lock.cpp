#include "layer/swap_lock.hpp"

#include "core/text.hpp"

namespace moiety {
namespace {

thread_local const SwapLock::Reading* innermost = nullptr;

}  // namespace

SwapLock::Reading::Reading(SwapLock& lock) : lock_(lock), outer_(innermost) {
  lock.refuse_reentry();
  const std::lock_guard turn(lock.turnstile_);
  lock.mutex_.lock_shared();
  innermost = this;
}

SwapLock::Reading::~Reading() {
  innermost = outer_;
  lock_.mutex_.unlock_shared();
}

void SwapLock::lock() {
  refuse_reentry();
  const std::lock_guard turn(turnstile_);
  mutex_.lock();
}

void SwapLock::refuse_reentry() const {
  for (const Reading* reading = innermost; reading != nullptr; reading = reading->outer_) {
    if (&reading->lock_ == this) {
      fail(ErrorCode::kInvalidArgument, "a hook or a back end cannot run or change the layer that is calling it");
    }
  }
}

}  // namespace moiety
