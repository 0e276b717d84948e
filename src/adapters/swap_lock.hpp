// Orders a layer's forwards against changes to what they read, across threads, streams and CUDA graphs.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <shared_mutex>
#include <span>

#include "core/fork.hpp"
#include "core/runtime.hpp"
#include "core/short_list.hpp"

namespace moiety {

/// A readers-writer lock in which a waiting writer holds back new readers, so that it cannot starve.
class FairSharedMutex {
 public:
  void lock();
  void unlock() { mutex_.unlock(); }
  void lock_shared();
  void unlock_shared() { mutex_.unlock_shared(); }

 private:
  std::mutex turnstile_;
  std::shared_mutex mutex_;
};

/// A readers-writer lock over a layer's adapters and weights: forwards read them, and changes write them.
///
/// On a GPU a forward holds the lock only while it launches, so its kernels may still be running when a change gets the
/// lock. Those on the change's own stream are ordered before it. If the layer has run on any other, the change first
/// waits for the device. It then waits for its own stream before it unlocks, so that a later forward on any stream sees
/// the whole change.
class SwapLock {
 public:
  explicit SwapLock(Device device) : device_(device), runtime_(runtime_of(device)) {}

  /// Held for one forward.
  class Reading {
   public:
    Reading(SwapLock& lock, Stream stream);
    Reading(const Reading&) = delete;
    Reading& operator=(const Reading&) = delete;
    ~Reading();

   private:
    friend class SwapLock;
    SwapLock& lock_;
    const Reading* outer_;  // if a hook of another layer has begun this forward, that layer's
    int generation_;
  };

  /// A layer that is to change, and the stream on which it will.
  struct Turn {
    SwapLock* lock;
    Stream stream;
  };

  /// Held for one change, of one layer or of several together.
  class Changing {
   public:
    explicit Changing(std::span<const Turn> turns);
    Changing(SwapLock& lock, Stream stream) : Changing(std::array{Turn{&lock, stream}}) {}
    Changing(const Changing&) = delete;
    Changing& operator=(const Changing&) = delete;
    ~Changing();

   private:
    ShortList<Turn> turns_;  // those that are not being captured
    ShortList<std::unique_lock<FairSharedMutex>> locks_;
  };

  /// Throws if this thread is inside a forward under this lock, where it would wait for itself.
  void refuse_reentry() const;
  /// Waits until the device has finished every forward so far.
  void drain() const;

  /// The layer, which a graph that captures one of its forwards keeps alive. It is empty if the caller does that
  /// itself.
  std::weak_ptr<const void> owner;

 private:
  void note_forward(Stream stream);
  bool has_forwards_outside(Stream stream) const;

  const Device device_;
  const Runtime& runtime_;
  RenewedInChild<FairSharedMutex> mutex_;
  // The stream of the forwards since the last change, or `this` if there were none.
  std::atomic<const void*> only_stream_ = this;
  std::atomic<bool> several_streams_ = false;
  std::atomic<bool> captured_ = false;  // a graph has captured a forward, and may replay it on any stream
};

}  // namespace moiety
