// The teams of the gemv kernel: what each works on, and how together they write the handoff's sentinels.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/experts/gemv/handoff.cuh"

namespace moiety::cuda {

inline constexpr int kGemvConsumerWarps = 4;
inline constexpr int kGemvConsumerThreads = kGemvConsumerWarps * kWarpSize;
inline constexpr int kGemvTeamThreads = kGemvConsumerThreads + kWarpSize;

/// The named barriers. kernel.cu has the table.
enum GemvBarrier { kStartBarrier, kFirstTeamBarrier, kSentinelBarrier = kFirstTeamBarrier + kGemvMaxTeams };

enum class Task { kShrink, kGemm, kNothing };

struct Assignment {
  Task task;
  int pair;
  int index;  // among the pair's teams with that task

  __device__ __forceinline__ int first_part(const GemvCut& cut) const { return index * cut.parts_per_team; }
  __device__ __forceinline__ int end_part(const GemvCut& cut, const GemmParams& gemm) const {
    return min(first_part(cut) + cut.parts_per_team, gemv_parts(gemm));
  }
};

__device__ __forceinline__ Assignment assignment_of(const ExpertsParams& params, const GemvLaunch& launch, int team) {
  if (team >= launch.teams(params)) return {Task::kNothing};
  if (team < launch.pairs * launch.shrinking_teams) return {Task::kShrink, team % launch.pairs, team / launch.pairs};
  team -= launch.pairs * launch.shrinking_teams;
  if (team < launch.cuts[kShared].teams) return {Task::kGemm, launch.pairs - 1, team};
  team -= launch.cuts[kShared].teams;
  return {Task::kGemm, team / launch.cuts[kRouted].teams, team % launch.cuts[kRouted].teams};
}

__device__ __forceinline__ int sentinel_barrier_threads(const GemvLaunch& launch) {
  return launch.teams_per_block * kGemvConsumerThreads + kWarpSize;
}

/// For the consumers of the call's first kernel, after its wait, when no earlier call can still read the buffers.
///
/// A team covers the values that it will itself store later. All of its consumers meet at the team's barrier
/// (GemvToken) before any stores a result, so no sentinel can overwrite one. The teams also divide among them the
/// buffers of the three later kernels, which start only after let_next_start_after_sentinels.
__device__ __forceinline__ void write_sentinels(const GemvLaunch& launch, int team, Assignment own, const GemvCut& cut,
                                                const GemmParams& gemm) {
  const GemvHandoff& handoff = launch.handoff;
  const auto for_each_chunk = [](int first, int end, int stride, auto visit) {
#pragma unroll 1
    for (int chunk = first + threadIdx.x % kGemvConsumerThreads; chunk < end; chunk += stride) visit(chunk);
  };
  if (own.task == Task::kShrink) {
    for_each_chunk(0, 2 * gemm.rank_chunks_per_row, kGemvConsumerThreads, [&](int chunk) {
      const int rank_chunk = own.index + chunk / 2 * launch.shrinking_teams;
      if (rank_chunk < gemm.rank_chunks_per_row)
        write_sentinel(handoff.shrunk[kUpPhase].of(own.pair), 2 * rank_chunk + chunk % 2);
    });
  } else if (own.task == Task::kGemm) {
    constexpr int kPartChunks = kGemvPartRows / 4;
    for_each_chunk(own.first_part(cut) * kPartChunks, own.end_part(cut, gemm) * kPartChunks, kGemvConsumerThreads,
                   [&](int chunk) { write_sentinel(handoff.sums[kUpPhase].of(own.pair), chunk); });
  }
  for_each_chunk(team * kGemvConsumerThreads, handoff.later_chunks,
                 launch.blocks * launch.teams_per_block * kGemvConsumerThreads,
                 [&](int chunk) { write_sentinel(handoff.activations.values, chunk); });
  arch::arrive_at(kSentinelBarrier, sentinel_barrier_threads(launch));
}

/// The next kernel polls as soon as it starts, and must not find an earlier call's results. So this waits at the
/// barrier where the block's consumers arrive after writing their sentinels, makes those visible to the whole GPU with
/// a fence, and only then lets it start. The fence takes a microsecond or two, so this has a warp of its own.
__device__ __forceinline__ void let_next_start_after_sentinels(const GemvLaunch& launch) {
  if (launch.phase == kUpPhase) {
    arch::sync_threads(kSentinelBarrier, sentinel_barrier_threads(launch));
    __threadfence();
  }
  let_next_kernel_start();
}

}  // namespace moiety::cuda
