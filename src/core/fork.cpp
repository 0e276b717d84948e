#include "core/fork.hpp"

#include <omp.h>
#include <pthread.h>

#include <unordered_map>

namespace moiety {
namespace {

struct ForkState {
  std::shared_mutex barrier;  // a fork holds it alone
  BriefMutex renewals_mutex;
  std::unordered_map<void*, void (*)(void*)> renewals;
  int generation = 0;
};

ForkState& state() {
  static auto& instance = *new ForkState;  // never destroyed: threads may still run while the process ends
  return instance;
}

void before_fork() {
  // GCC's OpenMP would wait for ever, in the child, for this thread's workers. Once they have ended, parent and child
  // each start their own at their next call.
  omp_pause_resource_all(omp_pause_soft);
  state().barrier.lock();
}

void in_parent() { state().barrier.unlock(); }

void in_child() {
  // The barrier knows its holder by a thread id, which the fork has changed, so it cannot be unlocked here.
  std::construct_at(&state().barrier);
  ++state().generation;
  for (const auto& [object, renew] : state().renewals) renew(object);
}

// The handlers are installed when the library loads, and not with the first layer: torch shares OpenMP's workers, and
// may have started them before any layer exists.
[[gnu::constructor]] void watch_forks() {
  state();
  pthread_atfork(before_fork, in_parent, in_child);
}

}  // namespace

std::shared_lock<std::shared_mutex> hold_back_forks() { return std::shared_lock(state().barrier); }

int fork_generation() { return state().generation; }

ForkRenewal::ForkRenewal(void* object, void (*renew)(void*)) : object_(object) {
  const std::lock_guard lock(state().renewals_mutex);
  state().renewals.emplace(object, renew);
}

ForkRenewal::~ForkRenewal() {
  const std::lock_guard lock(state().renewals_mutex);
  state().renewals.erase(object_);
}

}  // namespace moiety
