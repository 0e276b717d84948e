// Runs the routed and the shared experts over a batch, and combines them.
#include "backends/cpu/runner.hpp"

#include <limits>
#include <optional>
#include <utility>

#include "backends/cpu/backward/backward.hpp"
#include "backends/cpu/experts.hpp"

namespace moiety::cpu {
namespace {

// A long batch runs in chunks, which bounds the workspace. A chunk fills most of a tile for each expert, and seldom
// more, since each tile reads the weights again. Hooks see the whole batch.
std::int64_t chunk_tokens(const Problem& problem) {
  constexpr std::int64_t kShortest = 512;
  if (problem.hooked) return std::numeric_limits<std::int64_t>::max();
  if (!problem.routed.defined()) return kShortest;
  return std::max(kShortest, problem.routed.experts() * (kTilePairs * 3 / 4) / problem.config.top_k);
}

// It also prefetches for the next token, whose outputs lie `top_k` rows further.
void add_output(Sums& sums, const Row& output, std::int64_t column, float weight, int top_k) {
  if (column + kPanelWidth > output.size()) return add(sums, output.read(column), weight);
  const float* values = output.floats() + column;
  for (int i = 0; i < kPanelWidth; ++i) sums.values[i] += weight * values[i];
  const std::int64_t ahead = top_k * output.size();
  for (const int line : {0, kPanelWidth / 2}) {
    // The last token's address lies outside the outputs, hence integer arithmetic.
    const std::uintptr_t next = reinterpret_cast<std::uintptr_t>(values) + sizeof(float) * (ahead + line);
    __builtin_prefetch(reinterpret_cast<const void*>(next), 0, 2);
  }
}

class CpuRunner final : public Runner, public Differentiable {
 public:
  CpuRunner(const Problem& problem, const Isa& isa)
      : config_(problem.config), threads_(problem.threads), chunk_tokens_(chunk_tokens(problem)) {
    if (problem.routed.defined()) routed_.emplace(problem, *isa.kernels, false);
    if (problem.shared.defined()) shared_.emplace(problem, *isa.kernels, true);
    backward_ = make_backward(config_, routed_ ? &*routed_ : nullptr, shared_ ? &*shared_ : nullptr, *isa.backward);
  }

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    passes(arena, {0, std::min(tokens, chunk_tokens_)});
    return arena.used();
  }

  void run(const Call& call) const override {
    const std::int64_t total = call.batch.input.shape[0];
    for (std::int64_t first = 0; first < total;) {
      const Tokens tokens{first, std::min(total - first, chunk_tokens_)};
      Arena arena(call.workspace.data);
      Passes chunk = passes(arena, tokens);
      if (chunk.routed) chunk.routed->run(call);
      if (chunk.shared) chunk.shared->run(call);
      const int pieces = static_cast<int>(ceil_div(threads_, tokens.count));  // so that few tokens use every thread
      parallel_for(threads_, tokens.count * pieces, [&](std::int64_t task) {
        combine(call, chunk, task / pieces, first + task / pieces, static_cast<int>(task % pieces), pieces);
      });
      first += tokens.count;
    }
  }

  std::size_t backward_workspace_bytes(std::int64_t tokens) const override {
    return backward_->backward_workspace_bytes(tokens);
  }
  void backward(const BackwardCall& call) const override { backward_->backward(call); }

  std::size_t copied_bytes() const override {
    return (routed_ ? routed_->copied_bytes() : 0) + (shared_ ? shared_->copied_bytes() : 0);
  }

  void weights_changed(Stream /*stream*/) override {
    if (routed_) routed_->refresh();
    if (shared_) shared_->refresh();
  }

  bool release_quantized_weights() override {
    if (!(routed_ && routed_->wants_copy()) && !(shared_ && shared_->wants_copy())) return false;
    if (routed_) routed_->detach_quantized();
    if (shared_) shared_->detach_quantized();
    return true;
  }

 private:
  struct Passes {
    std::optional<ExpertPass> routed;
    std::optional<ExpertPass> shared;
  };

  Passes passes(Arena& arena, Tokens tokens) const {
    Passes result;
    if (routed_) result.routed.emplace(*routed_, arena, tokens);
    if (shared_) result.shared.emplace(*shared_, arena, tokens);
    return result;
  }

  // `row` is the token's place in the chunk. It does one of the `pieces` runs of its columns.
  void combine(const Call& call, const Passes& chunk, std::int64_t row, std::int64_t token, int piece,
               int pieces) const {
    const Batch& batch = call.batch;
    const int top_k = routed_ ? config_.top_k : 0;
    const ExpertLookup experts(batch, routed_ ? routed_->source.experts() : 0);
    if (call.fused.masked && experts.expert_of(token, 0) < 0) return;
    std::optional<float> weights[kMaxTopK];  // none for a skipped pair
    for (int choice = 0; choice < top_k; ++choice) {
      if (experts.expert_of(token, choice) < 0) continue;
      const float weight = config_.weight_on_input ? 1 : Strided(batch.routing.weights).value(token, choice);
      weights[choice] = weight * config_.routed_scaling_factor;
    }
    const float shared_weight = batch.shared_weights.defined() ? Strided(batch.shared_weights).value(token) : 1;

    const std::int64_t panels = ceil_div(batch.output.shape[batch.output.ndim - 1], kPanelWidth);
    const std::int64_t end = panels * (piece + 1) / pieces * kPanelWidth;
    for (std::int64_t column = panels * piece / pieces * kPanelWidth; column < end; column += kPanelWidth) {
      Sums sums{};
      for (int choice = 0; choice < top_k; ++choice) {
        if (weights[choice]) {
          add_output(sums, Row(chunk.routed->outputs(), row, choice), column, *weights[choice], top_k);
        }
        if (config_.no_combine) Row(batch.output, token, choice).write(column, std::exchange(sums, {}));
      }
      if (config_.no_combine) continue;
      if (chunk.shared) add(sums, Row(chunk.shared->outputs(), row).read(column), shared_weight);
      if (call.fused.addend.defined()) add(sums, Row(call.fused.addend, token).read(column));
      Row(batch.output, token).write(column, sums);
    }
  }

  ExpertsConfig config_;
  int threads_;
  std::int64_t chunk_tokens_;
  std::optional<ExpertSet> routed_;
  std::optional<ExpertSet> shared_;
  std::unique_ptr<Differentiable> backward_;
};

}  // namespace

std::unique_ptr<Runner> make_runner(const Problem& problem, const Isa& isa) {
  return std::make_unique<CpuRunner>(problem, isa);
}

}  // namespace moiety::cpu
