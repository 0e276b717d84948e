// Sizes and launches `Linear::forward` for plain weights on Hopper.
#include <algorithm>
#include <vector>

#include "backends/cuda/elementwise/convert_input.hpp"
#include "backends/cuda/linear/fused/params.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/weights/tensor_map.hpp"
#include "core/arena.hpp"

namespace moiety {
namespace cuda {
namespace {

/// The kernel is compiled only for sm_90a, so nothing may name it in a build without that.
constexpr bool kHasKernel = is_built_for(9, 0);
constexpr std::int64_t kMostTokens = 8192;

struct Scratch {
  ShrunkRows shrunk;
  TensorView input;  // for a batch whose own input TMA cannot read
  std::size_t bytes;
};

class FusedProduct final : public LinearRunner {
 public:
  FusedProduct(const LinearProblem& problem, std::span<const Projection> weights)
      : problem_(problem), shape_(problem.shape), shrink_(describe_update(problem)), forced_(forced_tile_size()) {
    const DeviceInfo& info = device_info(shape_.device.index);
    sms_ = problem.max_sms > 0 ? std::min(problem.max_sms, info.sms) : info.sms;
    shared_bytes_ = static_cast<int>(info.shared_bytes_per_block);
    const DeviceGuard guard(shape_.device.index);
    for (const Projection& projection : weights) {
      weights_.emplace_back(TensorView(), projection.weight);
      biases_.push_back(projection.bias.defined() ? Strided(projection.bias.select(0, 0)) : Strided());
    }
    prepare_shrink(shape_.dtype);
    if constexpr (kHasKernel) prepare_product(shape_.dtype, shared_bytes_);
  }

  std::int64_t most_tokens() const override { return kMostTokens; }
  std::size_t workspace_bytes(std::int64_t tokens) const override { return lay_out(tokens, nullptr).bytes; }

  void run(const LinearCall& call) const override {
    const DeviceGuard guard(shape_.device.index);
    // The driver encodes a tensor map only in a thread that has a context, which a new thread has not.
    check(cudaSetDevice(shape_.device.index), "use the GPU");
    const Scratch scratch = lay_out(call.tokens, call.workspace);
    TensorView input = call.batch.input.slice(0, call.first, call.tokens);
    if (!is_packed(input, shape_.dtype)) {
      launch_convert_input({.input = input}, {}, scratch.input, call.stream);
      input = scratch.input;
    }

    const ProductParams params = describe(call, scratch.shrunk);
    const Tiling& tiling = params.tiling;
    OperandMaps operands{.input = matrix_map(input, tiling.tile.tokens, tiling.box_k_tiles)};
    OutputMaps outputs{};
    for (int i = 0; i < problem_.outputs(); ++i) {
      operands.weights[i] = matrix_map(weights_[i].matrices()[0].select(0, 0), tiling.tile.columns, tiling.box_k_tiles);
      if (tiling.tile.wide()) outputs.of[i] = matrix_map(output_of(call, i), kStoreTokens, 1);
    }
    if (params.adapts) shrink(call, input, scratch.shrunk);
    const auto blocks = static_cast<int>(std::min<std::int64_t>(sms_, std::int64_t{tiling.token_tiles} * tiling.parts));
    if constexpr (kHasKernel) launch_product(shape_.dtype, params, operands, outputs, blocks, call.stream);
  }

  void weights_changed(Stream stream) const override {
    for (const PlainWeights& weights : weights_) weights.refresh_copy(stream);
  }

  std::size_t copied_bytes() const override {
    std::size_t bytes = 0;
    for (const PlainWeights& weights : weights_) bytes += weights.copied_bytes();
    return bytes;
  }

 private:
  Scratch lay_out(std::int64_t tokens, void* workspace) const {
    Arena arena(workspace);
    const int ranks = round_up(problem_.max_rank, kUpdateChunkRanks);
    const std::int64_t pitch = round_up(shape_.in, std::int64_t{8});
    auto* shrunk = arena.take<std::uint16_t>(tokens * problem_.outputs() * ranks);
    auto* input = arena.take<std::uint16_t>(tokens * pitch);
    return {{shrunk, static_cast<int>(tokens), ranks},
            TensorView::contiguous(input, shape_.dtype, shape_.device, {tokens, pitch}).slice(1, 0, shape_.in),
            arena.used()};
  }

  static TensorView output_of(const LinearCall& call, int index) {
    return call.batch.outputs[index].slice(0, call.first, call.tokens);
  }

  ProductParams describe(const LinearCall& call, const ShrunkRows& shrunk) const {
    ProductParams params{.tokens = static_cast<int>(call.tokens),
                         .k_tiles = static_cast<int>(ceil_div(shape_.in, kTileK)),
                         .output_count = problem_.outputs(),
                         .adapts = call.slots.any(),
                         .first_token = static_cast<int>(call.first),
                         .slots = call.slots,
                         .shrunk = shrunk,
                         .faults = problem_.faults};
    bool all_packed = true;
    for (int i = 0; i < params.output_count; ++i) {
      const TensorView output = output_of(call, i);
      params.outputs[i] = {.values = Strided(output),
                           .bias = biases_[i],
                           .table = problem_.tables[i],
                           .columns = static_cast<int>(shape_.outs[i]),
                           .packed = is_packed(output, shape_.dtype)};
      all_packed = all_packed && params.outputs[i].packed;
    }
    const TileSize tile = forced_ && (all_packed || !forced_->wide())
                              ? *forced_
                              : choose_tile_size(shape_, params.tokens, sms_, all_packed);
    params.tiling = tiling_of(shape_, params.tokens, tile, shared_bytes_);
    for (int i = 1; i < params.output_count; ++i) {
      const ProductOutput& before = params.outputs[i - 1];
      params.outputs[i].first_part = before.first_part + ceil_div(before.columns, tile.columns);
    }
    return params;
  }

  void shrink(const LinearCall& call, const TensorView& input, const ShrunkRows& shrunk) const {
    UpdateParams params = shrink_;
    describe_tokens(call, params);
    params.input = Strided(input);
    params.shrunk = shrunk;
    // For a short batch, blocks that find no tile would only be in the way of the product's.
    constexpr int kShortBatch = 64;
    constexpr int kFewBlocks = 32;
    const int blocks = call.tokens <= kShortBatch     ? std::min(kFewBlocks, sms_)
                       : call.tokens <= kWindowTokens ? sms_
                                                      : 2 * sms_;
    launch_shrink(params, launch_for(call, shape_.dtype, is_packed(input, shape_.dtype), params.output_count, blocks));
  }

  const LinearProblem& problem_;
  const LinearShape& shape_;
  UpdateParams shrink_;
  std::optional<TileSize> forced_;
  std::vector<PlainWeights> weights_;
  std::vector<Strided> biases_;
  int sms_ = 0;
  int shared_bytes_ = 0;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<LinearRunner> make_cuda_product(const LinearProblem& problem, std::span<const Projection> weights) {
  const bool hopper = cuda::device_info(problem.shape.device.index).major == 9;
  if (!hopper || std::ranges::any_of(weights, &Projection::quantized)) return nullptr;
  return std::make_unique<cuda::FusedProduct>(problem, weights);
}

}  // namespace moiety
