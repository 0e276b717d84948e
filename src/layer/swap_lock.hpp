#pragma once

#include <mutex>
#include <shared_mutex>

namespace moiety {

/// A shared mutex whose waiting writer holds back new readers, so that a stream of forwards cannot starve a swap.
class SwapLock {
 public:
  void lock() {
    const std::lock_guard turn(turnstile_);
    mutex_.lock();
  }
  void unlock() { mutex_.unlock(); }

  void lock_shared() {
    const std::lock_guard turn(turnstile_);
    mutex_.lock_shared();
  }
  void unlock_shared() { mutex_.unlock_shared(); }

 private:
  std::mutex turnstile_;
  std::shared_mutex mutex_;
};

}  // namespace moiety
