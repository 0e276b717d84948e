#pragma once

#include <mutex>
#include <shared_mutex>

namespace moiety {

/// Lets forwards run together, and changes to what they read run between them. A waiting change holds back new
/// forwards, so that it cannot starve.
class SwapLock {
 public:
  /// Held for one forward.
  class Reading {
   public:
    explicit Reading(SwapLock& lock);
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;
    ~Reading();

   private:
    friend class SwapLock;
    SwapLock& lock_;
    const Reading* outer_;  // that of the forward whose hook began this one
  };

  void lock();
  void unlock() { mutex_.unlock(); }
  /// Throws if this thread is inside a forward under this lock, where it would wait for itself.
  void refuse_reentry() const;

 private:
  std::mutex turnstile_;
  std::shared_mutex mutex_;
};

}  // namespace moiety
