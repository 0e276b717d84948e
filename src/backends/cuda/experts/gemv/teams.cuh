// The teams of the products kernel: what each works on, and how together they blank the mail.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/experts/gemv/handoff.cuh"

namespace moiety::cuda {

inline constexpr int kLoneMultiplyingWarps = 4;
inline constexpr int kLoneMultiplyingThreads = kLoneMultiplyingWarps * kWarpSize;
inline constexpr int kLoneTeamThreads = kLoneMultiplyingThreads + kWarpSize;

enum LoneBarrier { kStartBarrier, kFirstTeamBarrier, kBlankedBarrier = kFirstTeamBarrier + kLoneMostTeams };

enum class Task { kShrink, kMultiply, kNothing };

struct Assignment {
  Task task;
  int pair;
  int index;  // among the pair's teams with that task

  __device__ __forceinline__ int first_part(const LoneCut& cut) const { return index * cut.parts_per_team; }
  __device__ __forceinline__ int end_part(const LoneCut& cut, const Product& product) const {
    return min(first_part(cut) + cut.parts_per_team, lone_parts(product));
  }
};

__device__ __forceinline__ Assignment assignment_of(const Job& job, const LoneProducts& launch, int team) {
  if (team >= launch.teams(job)) return {Task::kNothing};
  if (team < launch.pairs * launch.shrinking_teams) return {Task::kShrink, team % launch.pairs, team / launch.pairs};
  team -= launch.pairs * launch.shrinking_teams;
  if (team < launch.cuts[kShared].teams) return {Task::kMultiply, launch.pairs - 1, team};
  team -= launch.cuts[kShared].teams;
  return {Task::kMultiply, team / launch.cuts[kRouted].teams, team % launch.cuts[kRouted].teams};
}

__device__ __forceinline__ int blanked_barrier_threads(const LoneProducts& launch) {
  return launch.teams_per_block * kLoneMultiplyingThreads + kWarpSize;
}

/// For the up phase's multiplying warps. A team blanks what it will itself post, which its barrier for the token puts
/// in order, and a share of what later kernels will.
__device__ __forceinline__ void blank_mail(const LoneProducts& launch, int team, Assignment own, const LoneCut& cut,
                                           const Product& product) {
  const LoneMail& mail = launch.mail;
  const auto for_each_chunk = [](int first, int end, int stride, auto visit) {
#pragma unroll 1
    for (int chunk = first + threadIdx.x % kLoneMultiplyingThreads; chunk < end; chunk += stride) visit(chunk);
  };
  if (own.task == Task::kShrink) {
    for_each_chunk(0, 2 * product.strips_per_row, kLoneMultiplyingThreads, [&](int chunk) {
      const int strip = own.index + chunk / 2 * launch.shrinking_teams;
      if (strip < product.strips_per_row) blank(mail.shrunk[kUpPhase].of(own.pair), 2 * strip + chunk % 2);
    });
  } else if (own.task == Task::kMultiply) {
    constexpr int kPartChunks = kLonePartRows / 4;
    for_each_chunk(own.first_part(cut) * kPartChunks, own.end_part(cut, product) * kPartChunks, kLoneMultiplyingThreads,
                   [&](int chunk) { blank(mail.sums[kUpPhase].of(own.pair), chunk); });
  }
  for_each_chunk(team * kLoneMultiplyingThreads, mail.later_chunks,
                 launch.blocks * launch.teams_per_block * kLoneMultiplyingThreads,
                 [&](int chunk) { blank(mail.activations.values, chunk); });
  ptx::arrive_at(kBlankedBarrier, blanked_barrier_threads(launch));
}

/// Later kernels poll as soon as they start. The fence takes a microsecond or two, so it has a warp of its own.
__device__ __forceinline__ void let_next_start_after_blanking(const LoneProducts& launch) {
  if (launch.phase == kUpPhase) {
    ptx::sync_threads(kBlankedBarrier, blanked_barrier_threads(launch));
    __threadfence();
  }
  let_next_kernel_start();
}

}  // namespace moiety::cuda
