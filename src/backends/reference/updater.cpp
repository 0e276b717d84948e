#include <limits>

#include "backends/reference/linear.hpp"
#include "core/linear_runner.hpp"

namespace moiety {
namespace reference {
namespace {

class ReferenceUpdater final : public LinearRunner {
 public:
  explicit ReferenceUpdater(const LinearProblem& problem) : problem_(problem) {}

  std::int64_t most_tokens() const override { return std::numeric_limits<std::int32_t>::max(); }
  std::size_t workspace_bytes(std::int64_t /*tokens*/) const override { return 0; }

  void run(const LinearCall& call) const override {
    for_each_index(call.tokens, problem_.threads, [&](std::int64_t index) {
      for (int output = 0; output < problem_.outputs(); ++output) update(call, call.first + index, output);
    });
  }

 private:
  void update(const LinearCall& call, std::int64_t token, int output) const {
    const Factors* table = problem_.tables[output];
    const int slot = call.slots.slot_of(token);
    if (slot < 0 || call.slots.rank_of(slot, table[slot].rank) == 0) return;
    const LoraTerm term(table, problem_.shape.dtype, call.slots, token, 0, row_of(call.batch.input, token),
                        problem_.shape.in);
    const Strided values(call.batch.outputs[output]);
    for (std::int64_t i = 0; i < problem_.shape.outs[output]; ++i) {
      values.set_value(token, i, static_cast<float>(values.value(token, i) + term[i]));
    }
  }

  const LinearProblem& problem_;
};

}  // namespace
}  // namespace reference

std::unique_ptr<LinearRunner> make_reference_updater(const LinearProblem& problem) {
  return std::make_unique<reference::ReferenceUpdater>(problem);
}

}  // namespace moiety
