// Sizes and launches the kernels of `Linear::add_update`.
#include <algorithm>
#include <sstream>
#include <string>

#include "backends/cuda/linear/kernels.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/runtime/variable.hpp"
#include "core/arena.hpp"
#include "core/text.hpp"

namespace moiety {
namespace cuda {
namespace {

constexpr std::int64_t kMostTokens = 8192;
// The host does not see the ids, so blocks beyond a window's tiles only sort and end. This many are enough for a tile
// each.
constexpr int kMostShares = 32;

// These change the speed, and no bit.
struct Tuning {
  int shrink_blocks_per_sm = 2;
  int expand_blocks_per_sm = 3;
  int shared_percent = 40;  // of the most shared memory that an SM can have; L1 gets the rest
};

Tuning chosen_tuning() {
  Tuning tuning;
  const std::string value(variable("MOIETY_CUDA_UPDATE"));
  if (value.empty()) return tuning;
  auto& [shrink, expand, percent] = tuning;
  std::istringstream numbers(value);
  numbers >> shrink >> expand >> percent;
  if (numbers.fail() || !numbers.eof() || std::min({shrink, expand, percent}) < 1 ||
      std::max({shrink, expand, percent}) > 100) {
    fail(ErrorCode::kInvalidArgument, "MOIETY_CUDA_UPDATE: expected three numbers from 1 to 100, got '{}'", value);
  }
  return tuning;
}

class CudaUpdater final : public Updater {
 public:
  explicit CudaUpdater(const UpdateProblem& problem)
      : problem_(problem), tuning_(chosen_tuning()), sms_(device_info(problem.shape.device.index).sms) {
    const LinearShape& shape = problem.shape;
    fixed_.faults = problem.faults;
    fixed_.inputs = static_cast<int>(shape.in);
    fixed_.input_pieces = ceil_div(fixed_.inputs, kPieceInputs);
    fixed_.output_count = problem.outputs();
    for (int i = 0; i < problem.outputs(); ++i) {
      const auto columns = static_cast<int>(shape.outs[i]);
      fixed_.outputs[i] = {.table = problem.tables[i], .columns = columns, .first_piece = output_pieces_};
      output_pieces_ += ceil_div(columns, kPieceColumns);
    }
    const DeviceGuard guard(shape.device.index);
    prepare_update_kernels(shape.dtype, tuning_.shared_percent);
  }

  std::int64_t most_tokens() const override { return kMostTokens; }

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    arena.take<float>(tokens * fixed_.output_count * fixed_.input_pieces *
                      round_up(problem_.max_rank, kUpdateChunkRanks));
    return arena.used();
  }

  void run(const UpdateCall& call) const override {
    UpdateParams params = fixed_;
    params.slots = call.slots;
    params.input = Strided(call.batch.input);
    params.partial_sums = static_cast<float*>(call.workspace);
    params.first_token = static_cast<int>(call.first);
    params.tokens = static_cast<int>(call.tokens);
    bool outputs_packed = true;
    for (int i = 0; i < params.output_count; ++i) {
      params.outputs[i].values = Strided(call.batch.outputs[i]);
      outputs_packed = outputs_packed && is_packed(call.batch.outputs[i]);
    }

    const DeviceGuard guard(problem_.shape.device.index);
    launch_shrink(params, launch_for(call, is_packed(call.batch.input), params.output_count * params.input_pieces,
                                     tuning_.shrink_blocks_per_sm));
    wait_for_outputs(call.batch, call.stream);
    launch_expand(params, launch_for(call, outputs_packed, output_pieces_, tuning_.expand_blocks_per_sm));
  }

  void wait_for_outputs(const LinearBatch& batch, Stream stream) const override {
    if (batch.outputs_ready == nullptr) return;
    const DeviceGuard guard(problem_.shape.device.index);
    check(cudaStreamWaitEvent(native(stream), static_cast<cudaEvent_t>(batch.outputs_ready)), "wait for outputs_ready");
  }

 private:
  bool is_packed(const TensorView& rows) const {
    return rows.dtype == problem_.shape.dtype && rows.strides[1] == 1 && rows.shape[1] % 8 == 0 &&
           (rows.shape[0] == 1 || rows.strides[0] % 8 == 0) && reinterpret_cast<std::uintptr_t>(rows.data) % 16 == 0;
  }

  // As many shares as fit on the GPU at once.
  UpdateLaunch launch_for(const UpdateCall& call, bool packed, int pieces, int blocks_per_sm) const {
    const std::int64_t fitting = std::int64_t{sms_} * blocks_per_sm / (pieces * ceil_div(call.tokens, kWindowTokens));
    const std::int64_t shares = std::clamp<std::int64_t>(fitting, 1, std::min<std::int64_t>(call.tokens, kMostShares));
    return {problem_.shape.dtype, packed, pieces, static_cast<int>(shares), call.stream};
  }

  const UpdateProblem& problem_;
  Tuning tuning_;
  int sms_;
  UpdateParams fixed_{};
  int output_pieces_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Updater> make_cuda_updater(const UpdateProblem& problem) {
  return std::make_unique<cuda::CudaUpdater>(problem);
}

}  // namespace moiety
