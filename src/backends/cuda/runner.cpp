// The runner owns a problem's weights on the GPU, and gives each call to a path (experts/path.hpp).
#include "backends/cuda/runner.hpp"

#include <algorithm>
#include <atomic>
#include <iterator>

#include "backends/cuda/backward/pass.hpp"
#include "backends/cuda/experts/describe.hpp"
#include "backends/cuda/experts/gemv/path.hpp"
#include "backends/cuda/experts/grouped/path.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/runtime/variable.hpp"
#include "core/packed_store.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

struct PathEntry {
  std::string_view name;
  std::unique_ptr<Path> (*make)(const PathContext&);  // it returns null if it could accept no call of the problem
};

/// A call takes the first path that accepts it and is fast for it. The last takes every call.
constexpr PathEntry kPaths[] = {
    {"gemv", make_gemv_path},
    {"grouped", make_grouped_path},
};

std::atomic<std::int64_t> forced_calls;

/// For tests and measurements: the path that takes every call that it accepts, or null.
const PathEntry* forced_path() {
  std::string_view name = variable("MOIETY_CUDA_PATH");
  if (name.empty() && !variable("MOIETY_CUDA_TILE").empty()) name = "grouped";  // whose shapes it names
  if (name.empty()) return nullptr;
  std::string known;
  for (const PathEntry& entry : kPaths) {
    if (entry.name == name) return &entry;
    known += text("{}{}", known.empty() ? "" : ", ", entry.name);
  }
  fail(ErrorCode::kInvalidArgument, "MOIETY_CUDA_PATH: '{}' is not one of {}", name, known);
}

class CudaRunner final : public Runner, public PackedStore, public Differentiable {
 public:
  CudaRunner(const Problem& problem, Engine engine)
      : problem_(problem),
        forced_(forced_path()),
        weights_(problem, engine),
        backward_(problem_, gpu_of(problem, engine)) {
    const PathContext context{problem_, weights_, gpu_of(problem, engine)};
    for (const PathEntry& entry : kPaths) {
      const bool is_last = &entry + 1 == std::end(kPaths);
      if (forced_ != nullptr && &entry != forced_ && !is_last) continue;
      if (std::unique_ptr<Path> path = entry.make(context)) {
        if (&entry == forced_) forced_path_ = path.get();
        paths_.push_back(std::move(path));
      }
    }
  }

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    return largest_workspace(tokens, problem_.config.top_k);
  }
  // Hooks expect a routing.
  std::optional<std::size_t> slab_workspace_bytes(std::int64_t rows) const override {
    if (problem_.hooked || problem_.shared.defined()) return std::nullopt;
    return largest_workspace(rows, 1);
  }
  std::size_t copied_bytes() const override { return weights_.copied_bytes(); }
  void weights_changed(Stream stream) override {
    const DeviceGuard guard(problem_.device.index);
    weights_.refresh_copies(stream);
  }
  bool release_quantized_weights() override {
    if (problem_.fp8_activations) return false;  // it reads them in place
    weights_.forget_quantized_sources();
    return true;
  }

  std::vector<std::int64_t> part_bytes() const override {
    std::vector<std::int64_t> bytes = weights_.packed(kRouted, kUpPhase).part_bytes();
    std::ranges::copy(weights_.packed(kRouted, kDownPhase).part_bytes(), std::back_inserter(bytes));
    return bytes;
  }
  void move_to(std::span<const TensorView> parts, bool fill, Stream stream) override {
    const DeviceGuard guard(problem_.device.index);
    const std::size_t of_up = weights_.packed(kRouted, kUpPhase).part_bytes().size();
    weights_.packed(kRouted, kUpPhase).move_to(parts.first(of_up), fill, stream);
    weights_.packed(kRouted, kDownPhase).move_to(parts.subspan(of_up), fill, stream);
  }
  void unpack(const ExpertWeights& routed, Stream stream) const override {
    const DeviceGuard guard(problem_.device.index);
    weights_.packed(kRouted, kUpPhase).unpack(routed.gate, routed.up, stream);
    weights_.packed(kRouted, kDownPhase).unpack({}, routed.down, stream);
  }

  void run(const Call& call) const override {
    const DeviceGuard guard(problem_.device.index);
    const int top_k = call.batch.slab_counts.defined() ? 1 : problem_.config.top_k;
    ExpertsParams params = describe_sizes(problem_, call.batch.input.shape[0], top_k);
    describe_weights(problem_, weights_, params);
    describe_batch(call.batch, call.fused, params);
    const auto takes_call = [&](const std::unique_ptr<Path>& path) {
      return path->accepts(call, params) && (forced_ != nullptr || path->is_fast_for(call, params));
    };
    const Path* path = std::find_if(paths_.begin(), paths_.end() - 1, takes_call)->get();
    if (path == forced_path_) ++forced_calls;
    path->run(call, params);
  }

  std::size_t backward_workspace_bytes(std::int64_t tokens) const override {
    return backward_.workspace_bytes(tokens, frozen_weights(problem_, weights_));
  }
  void backward(const BackwardCall& call) const override { backward_.run(call, frozen_weights(problem_, weights_)); }

 private:
  std::size_t largest_workspace(std::int64_t tokens, int top_k) const {
    std::size_t bytes = 0;
    for (const auto& path : paths_) bytes = std::max(bytes, path->workspace_bytes(tokens, top_k));
    return bytes;
  }

  Problem problem_;
  const PathEntry* forced_;
  const Path* forced_path_ = nullptr;
  DeviceWeights weights_;
  BackwardPass backward_;
  std::vector<std::unique_ptr<Path>> paths_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(const Problem& problem, Engine engine) {
  const DeviceGuard guard(problem.device.index);
  return std::make_unique<CudaRunner>(problem, engine);
}

std::int64_t forced_path_calls() { return forced_calls; }

std::vector<std::string> path_names() {
  std::vector<std::string> names;
  for (const PathEntry& entry : kPaths) names.emplace_back(entry.name);
  return names;
}

}  // namespace moiety::cuda
