#pragma once

#include <algorithm>
#include <cstdint>

namespace moiety::cpu {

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
