// How many CPU threads the process may use, and loops that run on them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>

namespace moiety::cpu {

/// What `Options::threads` of 0 stands for.
int usable_threads();
/// How many of `threads` the process's cgroups have the CPU time for. `root_folder` holds proc/ and sys/.
int threads_within_quota(int threads, const std::string& root_folder = "/");

/// A reference to a `work(begin, end)`. Unlike std::function, it never allocates.
class RangeWork {
 public:
  template <class Work>
  RangeWork(const Work& work)
      : work_(&work), call_([](const void* erased, std::int64_t begin, std::int64_t end) {
          (*static_cast<const Work*>(erased))(begin, end);
        }) {}

  void operator()(std::int64_t begin, std::int64_t end) const { call_(work_, begin, end); }

 private:
  const void* work_;
  void (*call_)(const void*, std::int64_t, std::int64_t);
};

/// Calls work(begin, end) on disjoint ranges that cover [0, count). A thread takes consecutive ranges until its share
/// is done, so it may prefetch past the end of one. `work` must not throw.
void parallel_ranges(int threads, std::int64_t count, RangeWork work);

template <class Work>
void parallel_for(int threads, std::int64_t count, const Work& work) {
  parallel_ranges(threads, count, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t index = begin; index < end; ++index) work(index);
  });
}

}  // namespace moiety::cpu
