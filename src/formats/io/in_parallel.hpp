// Spreads the work of a load over threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

namespace moiety::formats {

/// Calls `work` for each index below `count`. If calls throw, the error of the lowest index is rethrown. The threads
/// end before it returns, so a process may fork after a load.
inline void in_parallel(std::int64_t count, int threads, const std::function<void(std::int64_t)>& work) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::int64_t> next = 0;
  const auto take_turns = [&] {
    for (std::int64_t index = next++; index < count; index = next++) {
      try {
        work(index);
      } catch (...) {
        errors[index] = std::current_exception();
        next = count;
      }
    }
  };
  {
    std::vector<std::jthread> others;
    while (std::ssize(others) + 1 < std::min<std::int64_t>(threads, count)) others.emplace_back(take_turns);
    take_turns();
  }
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace moiety::formats
