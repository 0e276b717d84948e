// Sizes and launches the kernels of `Linear::add_update`.
#include <algorithm>

#include "backends/cuda/linear/update.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "core/arena.hpp"

namespace moiety {
namespace cuda {
namespace {

constexpr std::int64_t kMostTokens = 8192;
constexpr int kShrinkBlocksPerSm = 2;
constexpr int kExpandBlocksPerSm = 3;
// The host does not see the ids, so blocks beyond a window's tiles only sort and end. This many are enough for a tile
// each.
constexpr std::int64_t kMostShares = 32;

class CudaUpdater final : public LinearRunner {
 public:
  explicit CudaUpdater(const LinearProblem& problem)
      : problem_(problem), sms_(device_info(problem.shape.device.index).sms), fixed_(describe_update(problem)) {
    const DeviceGuard guard(problem.shape.device.index);
    prepare_shrink(problem.shape.dtype);
    prepare_expand(problem.shape.dtype);
  }

  std::int64_t most_tokens() const override { return kMostTokens; }

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    arena.take<float>(tokens * fixed_.output_count * fixed_.input_pieces *
                      round_up(problem_.max_rank, kUpdateChunkRanks));
    return arena.used();
  }

  void run(const LinearCall& call) const override {
    const DType dtype = problem_.shape.dtype;
    UpdateParams params = fixed_;
    describe_tokens(call, params);
    params.input = Strided(call.batch.input.slice(0, call.first, call.tokens));
    params.partial_sums = static_cast<float*>(call.workspace);
    bool outputs_packed = true;
    for (int i = 0; i < params.output_count; ++i) {
      params.outputs[i].values = Strided(call.batch.outputs[i]);
      outputs_packed = outputs_packed && is_packed(call.batch.outputs[i], dtype);
    }
    const UpdatedOutput& last = params.outputs[params.output_count - 1];
    const auto sized = [&](bool packed, int pieces, int blocks_per_sm) {
      const std::int64_t useful = pieces * ceil_div(call.tokens, kWindowTokens) * std::min(call.tokens, kMostShares);
      return launch_for(call, dtype, packed, pieces,
                        static_cast<int>(std::min<std::int64_t>(sms_ * blocks_per_sm, useful)));
    };

    const DeviceGuard guard(problem_.shape.device.index);
    launch_shrink(params, sized(is_packed(call.batch.input, dtype), params.output_count * params.input_pieces,
                                kShrinkBlocksPerSm));
    wait_for_outputs(call.batch, call.stream);
    launch_expand(params,
                  sized(outputs_packed, last.first_piece + ceil_div(last.columns, kPieceColumns), kExpandBlocksPerSm));
  }

  void wait_for_outputs(const LinearBatch& batch, Stream stream) const override {
    if (batch.outputs_ready == nullptr) return;
    const DeviceGuard guard(problem_.shape.device.index);
    check(cudaStreamWaitEvent(native(stream), static_cast<cudaEvent_t>(batch.outputs_ready)), "wait for outputs_ready");
  }

 private:
  const LinearProblem& problem_;
  int sms_;
  UpdateParams fixed_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<LinearRunner> make_cuda_updater(const LinearProblem& problem) {
  return std::make_unique<cuda::CudaUpdater>(problem);
}

}  // namespace moiety
