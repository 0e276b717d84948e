// A warp multiplies 64 features of the wide rows by two chunks of the shrunk ones, with the rows along the MMA's K.
// That is bound by memory, and an adapter may have only a few rows of an expert. So a block streams the rows of several
// adapters through one pipeline, and stores a gradient whenever an adapter's rows end.
#include <algorithm>

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/backward/gradient_tile.cuh"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kWarps = FactorLaunch::kWarps;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStages = 4;
constexpr int kStageRows = 32;
static_assert(sizeof(FactorLaunch) <= 4096, "the limit on a kernel's parameters");

struct Stage {
  uint4 wide[kWarps][kStageRows][8];  // each warp's features, with a row's chunks swizzled
  uint4 shrunk[2][kStageRows][2];
};
static_assert(sizeof(Stage::wide[0]) == GradientTile::kBytes && sizeof(Stage::shrunk) == kThreads * sizeof(uint4));

/// Consecutive rows that belong to one expert and one job's adapter.
struct Segment {
  int job = 0;
  int first_row = 0;
  int rows = 0;
  int plane = kNone;    // of the shrunk rows, for the chunk that this warp copies
  bool stores = false;  // it is the last to add to its gradient
};

/// The segments of a warp's lanes, cut into steps that each fill a stage.
class Steps {
 public:
  __device__ explicit Steps(const Segment& own)
      : own_(own), count_(max(ceil_div(own.rows, kStageRows), int{own.stores})), end_(inclusive_sum(count_)) {}

  __device__ int count() const { return last_lane(end_); }

  /// It has no rows if it is past the last.
  __device__ Segment operator[](int step) const {
    const int lane = __popc(__ballot_sync(kAllLanes, end_ <= step));
    if (lane == kWarpSize) return {};
    const int before = (step - end_ + count_) * kStageRows;
    return {from_lane(lane, own_.job), from_lane(lane, own_.first_row + before),
            from_lane(lane, min(own_.rows - before, kStageRows)), from_lane(lane, own_.plane),
            from_lane(lane, own_.stores && step + 1 == end_) != 0};
  }

 private:
  const Segment own_;
  const int count_;
  const int end_;
};

__device__ __forceinline__ int partial_pitch(const FactorRows& rows) {
  return round_up(rows.features, FactorLaunch::kWarpFeatures);
}

template <DType Type>
class FactorBlock {
 public:
  // Consecutive blocks take the same features of different experts, so that they share the tokens' rows in L2.
  __device__ __forceinline__ explicit FactorBlock(const FactorLaunch& launch)
      : launch_(launch), first_job_(find_job(launch)), rows_(launch.rows[launch.jobs[first_job_].rows]) {
    const int block = block_index() - (first_job_ == 0 ? 0 : launch.jobs[first_job_ - 1].end_block);
    const int units = pieces() > 0 ? pieces() : launch.experts;
    unit_ = block % units;
    first_feature_ = block / units * kFactorBlockFeatures;
  }

  __device__ __forceinline__ void run() {
    const int segments = pieces() > 0 ? max(ceil_div(launch_.experts * parts() - unit_, pieces()), 1) : count_jobs();
#pragma unroll 1
    for (int first = 0; first < segments; first += kWarpSize) {
      const int index = first + lane_index();
      stream(Steps(index >= segments ? Segment{}
                   : pieces() > 0    ? find_segment(first_job_, unit_ + index * pieces(), index + 1 == segments)
                                     : find_segment(first_job_ + index, unit_, true)));
    }
  }

 private:
  /// The first jobs gather rows that L2 holds, and the last stream theirs from DRAM, so the two kinds run side by side.
  __device__ static int block_index() { return blockIdx.x % 2 == 0 ? blockIdx.x / 2 : gridDim.x - 1 - blockIdx.x / 2; }
  __device__ static int find_job(const FactorLaunch& launch) {
    int index = 0;
    while (block_index() >= launch.jobs[index].end_block) ++index;
    return index;
  }
  __device__ int count_jobs() const {
    int end = first_job_ + 1;
    while (end < launch_.count && launch_.jobs[end].end_block == launch_.jobs[first_job_].end_block) ++end;
    return end - first_job_;
  }
  __device__ int pieces() const { return launch_.jobs[first_job_].pieces; }
  /// A piece takes several experts, or one of this many parts of one.
  __device__ int parts() const { return max(pieces() / launch_.experts, 1); }

  /// `part` counts through the parts of all experts.
  __device__ __forceinline__ Segment find_segment(int job, int part, bool stores) const {
    const int expert = part / parts();
    if (expert >= launch_.experts) return {.job = job, .stores = stores};
    const int* bounds = launch_.first_rows + expert * (launch_.bins + 1) + launch_.jobs[job].slot + 1;
    const int each = round_up(ceil_div(bounds[1] - bounds[0], parts()), kStageRows);
    const int first = min(bounds[0] + part % parts() * each, bounds[1]);
    return {job, first, min(each, bounds[1] - first), find_plane(launch_.jobs[job], warp_index() / 2), stores};
  }

  __device__ __forceinline__ int find_plane(const FactorJob& job, int index) const {
    const GradientChunk& chunk = job.chunks[index];
    const bool once =
        rows_.factors[1] != nullptr && shrinks_once(rows_.factors[0][job.slot], rows_.factors[1][job.slot]);
    // Where one shrink serves gate and up, its rows already hold both terms of their A. The batch may limit the rank,
    // and then the further planes were never written.
    const bool wanted =
        chunk.to != nullptr && !(index == 1 && once && job.adds_chunks) &&
        chunk.index * kChunkRanks < launch_.slots.rank_of(job.slot, rows_.factors[chunk.matrix][job.slot].rank);
    return !wanted ? kNone : chunk.index + (chunk.matrix == 1 && !once ? rows_.planes_per_matrix : 0);
  }

  // The barrier shows each warp the others' copies, and also frees the stage that all have just left.
  __device__ __forceinline__ void stream(const Steps& steps) {
    extern __shared__ __align__(128) Stage stages[];
    const int count = steps.count();
    Segment next = steps[0];
    int source = source_of(next);
#pragma unroll 1
    for (int step = 1 - kStages; step < count; ++step) {
      arch::wait_for_copy_groups<kStages - 2>();
      __syncthreads();
      if (step + kStages - 1 < count) copy(next, source, stages[(step + kStages - 1) % kStages]);
      arch::commit_copy_group();
      next = steps[step + kStages];
      source = source_of(next);
      if (step < 0 || own_feature() >= rows_.features) continue;
      multiply(stages[step % kStages]);
      const Segment present = steps[step];
      if (present.stores) store(launch_.jobs[present.job], stages[step % kStages].wide[warp_index()]);
    }
  }

  __device__ int own_feature() const { return first_feature_ + warp_index() * FactorLaunch::kWarpFeatures; }

  /// Where the wide row of this lane's number lies.
  __device__ __forceinline__ int source_of(const Segment& step) const {
    const int row = step.first_row + lane_index();
    return lane_index() >= step.rows ? 0 : rows_.wide_of_row != nullptr ? rows_.wide_of_row[row] : row;
  }

  /// Rows past the end are zeros on both sides, since they may be another adapter's NaN.
  __device__ __forceinline__ void copy(const Segment& step, int source, Stage& stage) const {
    const int feature = first_feature_ + lane_index() * 8;
    const bool inside = feature < rows_.features;
#pragma unroll
    for (int i = 0; i < kStageRows / kWarps; ++i) {
      const int row = i * kWarps + warp_index();
      const void* from =
          arch::row_address(rows_.wide.data + (inside ? feature : 0), from_lane(row, source), rows_.wide.pitch * 2);
      arch::copy16(arch::shared_address(&stage.wide[lane_index() / 8][row][(lane_index() ^ row) % 8]), from,
                   inside && row < step.rows);
    }
    const int row = threadIdx.x / 2 % kStageRows;
    const bool present = step.plane != kNone && row < step.rows;
    const std::int64_t index = present ? std::int64_t{step.plane} * launch_.set_rows + step.first_row + row : 0;
    arch::copy16(arch::shared_address(stage.shrunk) + threadIdx.x * sizeof(uint4),
                 reinterpret_cast<const uint4*>(rows_.shrunk) + index * 2 + threadIdx.x % 2, present);
  }

  __device__ __forceinline__ void multiply(const Stage& stage) {
    const int lane = lane_index();
    const auto load = [](const uint4& row) { return arch::load_transposed_matrices(arch::shared_address(&row)); };
#pragma unroll
    for (int first = 0; first < kStageRows; first += 16) {
      const int shrunk_row = first + lane / 16 * 8 + lane % 8;
      const uint4 ranks[2] = {load(stage.shrunk[0][shrunk_row][lane / 8 % 2]),
                              load(stage.shrunk[1][shrunk_row][lane / 8 % 2])};
#pragma unroll
      for (int eight = 0; eight < 8; eight += 2) {
        const uint4 wide = load(stage.wide[warp_index()][first + lane % 16][(eight + lane / 16) ^ (lane % 8)]);
#pragma unroll
        for (int chunk = 0; chunk < 2; ++chunk) {
          arch::mma<Type>(sums_[chunk].values[eight], ranks[chunk], {wide.x, wide.y});
          arch::mma<Type>(sums_[chunk].values[eight + 1], ranks[chunk], {wide.z, wide.w});
        }
      }
    }
  }

  /// `room` is the part of the stage that only this warp has read.
  __device__ __forceinline__ void store(const FactorJob& job, void* room) {
    if (job.adds_chunks) {
#pragma unroll
      for (int i = 0; i < 32; ++i) sums_[0].values[i / 4][i % 4] += sums_[1].values[i / 4][i % 4];
    }
    const int chunks = job.adds_chunks || job.chunks[1].to == nullptr ? 1 : 2;
    const bool partial = job.pieces > 1;
    const int pitch = partial_pitch(rows_);
#pragma unroll 1
    for (int i = 0; i < chunks; ++i, sums_[0] = sums_[1]) {
      const GradientChunk chunk = partial ? GradientChunk{.to = job.partials + i * kChunkRanks * pitch,
                                                          .expert_stride = 2 * kChunkRanks * pitch,
                                                          .rank_stride = pitch,
                                                          .feature_stride = 1,
                                                          .dtype = DType::kF32,
                                                          .ranks = kChunkRanks}
                                          : job.chunks[i];
      GradientTile(room, sums_[0])
          .store(chunk, unit_, own_feature(), partial ? pitch : rows_.features, launch_.accumulates && !partial);
    }
    sums_[0] = sums_[1] = {};
  }

  const FactorLaunch& launch_;
  const int first_job_;
  const FactorRows& rows_;
  int unit_;  // an expert, or a piece
  int first_feature_;
  ChunkSums sums_[2] = {};
};

template <DType Type>
__global__ void __launch_bounds__(kThreads, 3) factors_kernel(const __grid_constant__ FactorLaunch launch) {
  FactorBlock<Type> block(launch);
  wait_for_previous_kernel();
  let_next_kernel_start();
  block.run();
}

/// A thread for each value of each job's two chunks.
__global__ void __launch_bounds__(kThreads) sum_pieces_kernel(const __grid_constant__ FactorLaunch launch) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const FactorJob& job = launch.jobs[blockIdx.z];
  const FactorRows& rows = launch.rows[job.rows];
  const GradientChunk& chunk = job.chunks[blockIdx.y / kChunkRanks];
  const int rank = blockIdx.y % kChunkRanks;
  const int feature = blockIdx.x * kThreads + threadIdx.x;
  const bool added = job.adds_chunks && blockIdx.y >= kChunkRanks;
  if (job.pieces <= 1 || chunk.to == nullptr || added || rank >= chunk.ranks || feature >= rows.features) return;
  const std::int64_t at = rank * chunk.rank_stride + feature * chunk.feature_stride;
  float sum = launch.accumulates ? load_float(chunk.to, chunk.dtype, at) : 0;
#pragma unroll 8
  for (int piece = 0; piece < job.pieces; ++piece) {
    sum += job.partials[(piece * 2 * kChunkRanks + blockIdx.y) * partial_pitch(rows) + feature];
  }
  store_float(chunk.to, chunk.dtype, at, sum);
}

auto kernel_for(DType dtype) {
  return dtype == DType::kBF16 ? factors_kernel<DType::kBF16> : factors_kernel<DType::kF16>;
}

}  // namespace

void prepare_factor_gradients(DType dtype) {
  check(cudaFuncSetAttribute(kernel_for(dtype), cudaFuncAttributeMaxDynamicSharedMemorySize, kStages * sizeof(Stage)),
        "reserve shared memory for the factors' gradients");
}

void launch_factor_gradients(const FactorLaunch& jobs, Stream stream) {
  launch(kernel_for(jobs.dtype), {dim3(jobs.jobs[jobs.count - 1].end_block), kThreads, kStages * sizeof(Stage)}, stream,
         jobs);
  int features = 0;
  for (const FactorJob& job : std::span(jobs.jobs, jobs.count)) {
    if (job.pieces > 1) features = std::max(features, jobs.rows[job.rows].features);
  }
  if (features == 0) return;
  launch(sum_pieces_kernel, {dim3(ceil_div(features, kThreads), 2 * kChunkRanks, jobs.count), kThreads}, stream, jobs);
}

}  // namespace moiety::cuda
