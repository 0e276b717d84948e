// Keeps layers usable in the child of a fork, which has only the thread that forked.
//
// A fork waits for short steps that change shared state. It cannot wait for whole calls, since a call may be inside a
// hook that needs the forking thread, as a Python hook needs the GIL. So the child gets new locks in place of those
// that calls hold.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>

namespace moiety {

/// No thread forks while the result is held. The holder must not wait for another thread, or call the caller's code.
std::shared_lock<std::shared_mutex> hold_back_forks();

/// A mutex for such a step.
class BriefMutex {
 public:
  void lock() {
    std::shared_lock no_forks = hold_back_forks();
    mutex_.lock();
    no_forks_ = std::move(no_forks);
  }
  void unlock() {
    const std::shared_lock no_forks = std::move(no_forks_);
    mutex_.unlock();
  }

 private:
  std::mutex mutex_;
  std::shared_lock<std::shared_mutex> no_forks_;
};

/// How many forks lie between the first process and this one.
int fork_generation();

/// The object that `make` returns, made at the first call from this place in the code. It is never destroyed, since
/// threads may still run while the process ends.
///
/// A `static` variable would do the same under a hidden lock, and a child that is forked while another thread holds
/// that lock would wait for ever. Here threads that race each make an object, and all but the first discard theirs.
template <class Make>
auto& process_wide(Make make) {
  using Object = decltype(make());
  static constinit std::atomic<Object*> instance = nullptr;
  Object* first = instance;
  if (first != nullptr) return *first;
  std::unique_ptr<Object> own(new Object(make()));
  return instance.compare_exchange_strong(first, own.get()) ? *own.release() : *first;
}

/// Has `renew(object)` called in the child of every fork, for as long as it lives.
class ForkRenewal {
 public:
  ForkRenewal(void* object, void (*renew)(void*));
  ForkRenewal(const ForkRenewal&) = delete;
  ForkRenewal& operator=(const ForkRenewal&) = delete;
  ~ForkRenewal();

 private:
  void* object_;
};

/// A lock that a forked child finds free, whichever threads held it.
template <class Lock>
class RenewedInChild {
 public:
  Lock& operator*() { return lock_; }
  Lock* operator->() { return &lock_; }

 private:
  Lock lock_;
  ForkRenewal renewal_{&lock_, [](void* lock) { std::construct_at(static_cast<Lock*>(lock)); }};
};

}  // namespace moiety
