#pragma once

#include <filesystem>

namespace moiety::cpu {

/// How many of `threads` the process's cgroups have the CPU time for. `root` holds proc/ and sys/.
int threads_within_quota(int threads, const std::filesystem::path& root = "/");

}  // namespace moiety::cpu
