#include "core/quota.hpp"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>

namespace moiety::cpu {
namespace {

// Rounded down: when the quota runs out every thread stops, and threads that wait for each other spend it too.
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

int threads_within_quota(int threads, const std::filesystem::path& root) {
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

}  // namespace moiety::cpu
