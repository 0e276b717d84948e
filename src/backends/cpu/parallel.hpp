#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>

namespace moiety::cpu {

/// Enough tasks that no thread waits long for the last one.
inline constexpr int kTasksPerThread = 16;

/// Calls work(begin, end) on disjoint ranges that cover [0, count). `work` must not throw.
template <class Work>
void parallel_ranges(int threads, std::int64_t count, const Work& work) {
  // OpenMP allocates for a team of one, and for a team of another size than the last.
  if (threads <= 1 || count <= 1) {
    if (count > 0) work(std::int64_t{0}, count);
    return;
  }
  const std::int64_t tasks = std::min(count, std::int64_t{threads} * kTasksPerThread);
  std::atomic<std::int64_t> next = 0;
  // A caller may flush subnormals on its own thread only, and bits must not depend on which thread does a task.
  std::fenv_t callers;
  std::fegetenv(&callers);
#pragma omp parallel num_threads(threads)
  {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    for (std::int64_t task = next++; task < tasks; task = next++) {
      work(count * task / tasks, count * (task + 1) / tasks);
    }
    std::fesetenv(&own);
  }
}

template <class Work>
void parallel_for(int threads, std::int64_t count, const Work& work) {
  parallel_ranges(threads, count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) work(index);
  });
}

}  // namespace moiety::cpu
