#include "core/threads.hpp"

#include <omp.h>

#include <atomic>
#include <cfenv>
#include <filesystem>
#include <fstream>
#include <string>

namespace moiety::cpu {
namespace {

constexpr int kMostShares = 256;
// Enough that no thread waits long for the last one.
constexpr int kTasksPerShare = 32;

// Consecutive tasks. Their owner takes them from the front, and threads that have finished their own from the back.
class alignas(64) Share {
 public:
  void reset() { taken_ = 0; }

  // One of `size` tasks, or -1 if none is left.
  int take(int size, bool owner) {
    const std::atomic_ref taken(taken_);
    if (!owner && count(taken.load(std::memory_order_relaxed)) >= size) return -1;
    const int before = taken.fetch_add(owner ? 1 : kFromBack, std::memory_order_relaxed);
    if (count(before) >= size) return -1;
    return owner ? before % kFromBack : size - 1 - before / kFromBack;
  }

 private:
  static constexpr int kFromBack = 1 << 16;
  static int count(int taken) { return taken % kFromBack + taken / kFromBack; }

  int taken_;
};

// The cgroup's quota in whole CPUs. It rounds down, because the kernel pauses every thread once the quota is spent, and
// threads that spin at a barrier spend it too.
int within(int threads, const std::filesystem::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {  // then version 1
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, threads)) : threads;
}

}  // namespace

int threads_within_quota(int threads, const std::string& root_folder) {
  const std::filesystem::path root = root_folder;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // Every ancestor's quota binds. A container may have its own group mounted as the topmost.
    std::filesystem::path group = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    threads = within(threads, group);
    for (const auto& name : std::filesystem::path(path).relative_path()) threads = within(threads, group /= name);
  }
  return threads;
}

// OpenMP's default heeds OMP_NUM_THREADS and torch.set_num_threads, but neither a later affinity mask nor a quota.
int usable_threads() { return threads_within_quota(std::min(omp_get_max_threads(), omp_get_num_procs())); }

void parallel_ranges(int threads, std::int64_t count, RangeWork work) {
  // OpenMP allocates for a team of one, and for a team of another size than the last.
  if (threads <= 1 || count <= 1) {
    if (count > 0) work(0, count);
    return;
  }
  const int owners = static_cast<int>(std::min<std::int64_t>({threads, kMostShares, count}));
  const int size = static_cast<int>(std::min<std::int64_t>(kTasksPerShare, (count + owners - 1) / owners));
  const int tasks = owners * size;
  Share shares[kMostShares];
  for (int owner = 0; owner < owners; ++owner) shares[owner].reset();

  // A caller may flush subnormals on its own thread only, and bits must not depend on which thread does a task.
  std::fenv_t callers;
  std::fegetenv(&callers);
#pragma omp parallel num_threads(threads)
  {
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&callers);
    const int thread = omp_get_thread_num();
    // A thread does its own share, and then steals from the others'. With one task in each share there is nothing to
    // steal, unless OpenMP gave fewer threads than there are shares.
    const int turns = size > 1 || omp_get_num_threads() < owners ? owners : thread < owners ? 1 : 0;
    for (int turn = 0; turn < turns; ++turn) {
      const int owner = (thread + turn) % owners;
      for (int task = 0; (task = shares[owner].take(size, owner == thread)) >= 0;) {
        task += owner * size;
        const std::int64_t begin = count * task / tasks;
        const std::int64_t end = count * (task + 1) / tasks;
        if (begin < end) work(begin, end);
      }
    }
    std::fesetenv(&own);
  }
}

}  // namespace moiety::cpu
