// Adds adapters' updates to a dense product. Tokens are sorted by adapter, so that a segment reads its factors once.
#include <vector>

#include "backends/cpu/lora.hpp"
#include "backends/cpu/plan.hpp"
#include "core/linear_runner.hpp"

namespace moiety {
namespace cpu {
namespace {

constexpr std::int64_t kMostTokens = 512;
// The columns of one task of the expand: few enough that one token's update is shared among the threads.
constexpr std::int64_t kRunColumns = 16 * kPanelWidth;

class CpuUpdater final : public LinearRunner {
 public:
  explicit CpuUpdater(const LinearProblem& problem)
      : problem_(problem), multiplier_(fastest_multiplier(*chosen_isa().kernels, problem.shape.dtype)) {
    for (int output = 0; output < problem.outputs(); ++output) {
      for (std::int64_t column = 0; column < problem.shape.outs[output]; column += kRunColumns) {
        runs_.push_back({output, column});
      }
    }
  }

  std::int64_t most_tokens() const override { return kMostTokens; }

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    Arena arena;
    take_scratch(arena, tokens);
    return arena.used();
  }

  void run(const LinearCall& call) const override {
    Arena arena(call.workspace);
    Scratch scratch = take_scratch(arena, call.tokens);
    scratch.plan.build({call.first, call.tokens}, 1, {}, call.slots);
    const std::span<const Segment> segments = scratch.plan.segments();
    parallel_for(problem_.threads, std::ssize(segments),
                 [&](std::int64_t index) { shrink(call, scratch, segments[index]); });
    const std::int64_t runs = std::ssize(runs_);
    parallel_for(problem_.threads, std::ssize(segments) * runs,
                 [&](std::int64_t task) { expand(call, scratch, segments[task / runs], runs_[task % runs]); });
  }

 private:
  struct Run {
    int output;
    std::int64_t first_column;
  };

  struct Scratch {
    Plan plan;
    Operands inputs;
    Operands shrunk;  // for each token, one for each output
  };

  Scratch take_scratch(Arena& arena, std::int64_t tokens) const {
    return {{arena, tokens},
            {arena, multiplier_, tokens, problem_.shape.in},
            {arena, multiplier_, tokens * problem_.outputs(), problem_.max_rank}};
  }

  LowRank update_of(const LinearCall& call, Segment segment, int output) const {
    return {problem_.tables[output], problem_.shape.dtype, call.slots, segment.front().slot, 0};
  }
  std::int64_t place_of(const Pair& pair, int output) const { return pair.index * problem_.outputs() + output; }

  // shrunk = scale * A input, for every output
  void shrink(const LinearCall& call, const Scratch& scratch, Segment segment) const {
    const int size = static_cast<int>(segment.size());
    const std::byte* operands[kSegmentPairs];
    for (int i = 0; i < size; ++i) {
      scratch.inputs.set(segment[i].index, {call.batch.input, call.first + segment[i].index});
      operands[i] = scratch.inputs[segment[i].index];
    }
    for (int output = 0; output < problem_.outputs(); ++output) {
      const LowRank update = update_of(call, segment, output);
      for (int row = 0; row < update.rank(); row += kPanelWidth) {
        Sums sums[kSegmentPairs];
        std::fill_n(sums, size, Sums{});
        multiplier_.multiply(update.a(0, problem_.shape.in).panel(row), {operands, size}, sums);
        for (int i = 0; i < size; ++i) {
          scale(sums[i], update.scale());
          scratch.shrunk.set(place_of(segment[i], output), row, update.rank(), sums[i]);
        }
      }
    }
  }

  // output += B shrunk
  void expand(const LinearCall& call, const Scratch& scratch, Segment segment, Run run) const {
    const LowRank update = update_of(call, segment, run.output);
    if (update.rank() == 0) return;
    const int size = static_cast<int>(segment.size());
    const std::byte* operands[kSegmentPairs];
    for (int i = 0; i < size; ++i) operands[i] = scratch.shrunk[place_of(segment[i], run.output)];
    const auto row = [&](int i) { return Row(call.batch.outputs[run.output], call.first + segment[i].index); };
    const Matrix b = update.b(problem_.shape.outs[run.output]);
    const std::int64_t end = std::min(b.rows, run.first_column + kRunColumns);
    for (std::int64_t column = run.first_column; column < end; column += kPanelWidth) {
      Sums sums[kSegmentPairs];
      for (int i = 0; i < size; ++i) sums[i] = row(i).read(column);
      multiplier_.expand(b.panel(column), {operands, size}, sums);
      for (int i = 0; i < size; ++i) row(i).write(column, sums[i]);
    }
  }

  const LinearProblem& problem_;
  const Multiplier& multiplier_;
  std::vector<Run> runs_;
};

}  // namespace
}  // namespace cpu

std::unique_ptr<LinearRunner> make_cpu_updater(const LinearProblem& problem) {
  return std::make_unique<cpu::CpuUpdater>(problem);
}

}  // namespace moiety
