#include "backends/reference/linear.hpp"
#include "backends/reference/reference.hpp"
#include "backends/reference/select_experts.hpp"

namespace moiety::reference {
namespace {

class ReferenceRouter final : public Router {
 public:
  explicit ReferenceRouter(const RouterProblem& problem) : problem_(problem) {}

  std::size_t workspace_bytes(std::int64_t /*tokens*/) const override { return 0; }

  void route(const RouterCall& call) const override {
    for_each_index(call.input.shape[0], problem_.threads, [&](std::int64_t token) {
      if (call.routing.ids.defined()) choose_experts(call, token);
      if (call.shared_weights.defined()) gate_shared_expert(call, token);
    });
  }

 private:
  // Gives a function from a row's number to that row of (W + scale * B A) x.
  auto product(const TensorView& weight, const Factors* factors, const RouterCall& call, std::int64_t token) const {
    const Row x = row_of(call.input, token);
    const std::int64_t hidden = weight.shape[1];
    const LoraTerm term(factors, problem_.adapter_dtype, call.slots, token, 0, x, hidden);
    return [&weight, x, hidden, term](int row) { return dot(row_of(weight, row), x, hidden) + term[row]; };
  }

  void choose_experts(const RouterCall& call, std::int64_t token) const {
    if (call.logits.defined()) {
      const auto given = [&](int expert) { return row_of(call.logits, token)[expert]; };
      select_experts(problem_, given, call, token);
    } else {
      select_experts(problem_, product(problem_.weights.weight, call.router_factors, call, token), call, token);
    }
  }

  void gate_shared_expert(const RouterCall& call, std::int64_t token) const {
    const double logit = product(problem_.weights.shared_gate, call.shared_gate_factors, call, token)(0);
    Strided(call.shared_weights).set_value(token, 0, static_cast<float>(sigmoid(logit)));
  }

  RouterProblem problem_;
};

}  // namespace

std::unique_ptr<Router> make_router(const RouterProblem& problem) { return std::make_unique<ReferenceRouter>(problem); }

}  // namespace moiety::reference
