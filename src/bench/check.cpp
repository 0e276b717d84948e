#include "bench/check.hpp"

#include <algorithm>
#include <set>

#include "bench/plain.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety::bench {
namespace {

// Counts tokens through all the batches.
Values token_row(const TensorView& all, std::int64_t token, Stream stream) {
  return download<float>(all.select(0, token / all.shape[1]).select(0, token % all.shape[1]), stream);
}

Values expected_output(const Model& model, const Batches& batches, std::int64_t token, int adapter) {
  const Machine& machine = model.machine();
  const TensorView ids = batches.expert_ids.view().select(0, token / batches.tokens).select(0, token % batches.tokens);
  const auto experts = download<std::int32_t>(ids, machine.stream());
  const Values weights = token_row(batches.weights, token, machine.stream());
  const Values input = token_row(batches.input, token, machine.stream());
  Values output(input.size());
  for (std::size_t j = 0; j < experts.size(); ++j) {
    output = plus(output, weights[j], plain_output(model, experts[j], adapter, input));
  }
  return output;
}

void require_close(const char* what, std::int64_t token, const Values& got, const Values& expected, double bound) {
  const double error = norm(plus(got, -1, expected)) / norm(expected);
  if (!(error <= bound)) {
    fail(ErrorCode::kDevice, "wrong result: the {} of token {} is off by {:.3g} of its norm; {:.3g} is allowed", what,
         token, error, bound);
  }
}

// The first, one between, and the last.
std::set<std::int64_t> probes_of(const Batches& batches) {
  const auto& live = batches.live;
  const Batches::Run between = live[live.size() / 3];
  return {live.front().first, between.first + between.tokens / 3, live.back().first + live.back().tokens - 1};
}

Forward forward_of(const Experts& experts) {
  return
      [&experts](const Batch& batch, Workspace workspace, Stream stream) { experts.forward(batch, workspace, stream); };
}

// Records `forward` over all the batches, replays it once on poisoned memory, and checks that the output is finite.
Timer finite_timer(const Model& model, const Batches& batches, const Tensor& scratch, const Forward& forward,
                   double* first_us = nullptr) {
  const Machine& machine = model.machine();
  const Runtime& runtime = runtime_of(machine.device());
  const Stream stream = machine.stream();
  const Workspace workspace{scratch.view().data, scratch.bytes()};
  std::vector<Batch> calls;
  for (std::int64_t index = 0; index < batches.count; ++index) calls.push_back(batches[index]);
  const Timer replay = machine.record([=] {
    for (const Batch& batch : calls) forward(batch, workspace, stream);
  });
  for (const Tensor& tensor : {scratch, batches.output}) runtime.fill(tensor.view().data, 0xFF, tensor.bytes(), stream);
  const double replay_us = replay();
  if (first_us != nullptr) *first_us = replay_us / static_cast<double>(batches.count);

  std::vector<TensorView> written;
  for (const auto [first, tokens] : batches.live) {
    written.push_back(calls[first / batches.tokens].output.slice(0, first % batches.tokens, tokens));
  }
  if (runtime.find_non_finite(written, model.dtype(), stream)) {
    fail(ErrorCode::kDevice, "wrong result: the output has values that are not finite, or were never written");
  }
  // The copies keep alive the memory that the replay uses.
  return [replay, scratch, batches] { return replay() / static_cast<double>(batches.count); };
}

Tensor scratch_of(const Model& model, std::size_t bytes) {
  return {DType::kU8, model.machine().device(), {static_cast<std::int64_t>(bytes)}};
}

}  // namespace

Timer checked_timer(const Model& model, const Batches& batches, std::size_t workspace_bytes, const Forward& forward) {
  const Stream stream = model.machine().stream();
  const Tensor scratch = scratch_of(model, workspace_bytes);
  Timer timer = finite_timer(model, batches, scratch, forward);
  const std::set<std::int64_t> probes = probes_of(batches);
  for (const std::int64_t token : probes) {
    const int adapter = batches.adapters[token];
    const Values got = token_row(batches.output, token, stream);
    const Values expected = expected_output(model, batches, token, adapter);
    require_close("output", token % batches.tokens, got, expected, tolerance(model.kind()));
    if (adapter < 0 || token != *probes.rbegin()) continue;

    Batch without_adapters = batches[token / batches.tokens];
    without_adapters.adapters = {};
    forward(without_adapters, {scratch.view().data, workspace_bytes}, stream);
    require_close("adapter's effect", token % batches.tokens, plus(got, -1, token_row(batches.output, token, stream)),
                  plus(expected, -1, expected_output(model, batches, token, -1)), 2 * tolerance(model.kind()));
  }
  return timer;
}

Timer checked_timer(const Model& model, const Batches& batches, const Experts& experts) {
  return checked_timer(model, batches, batches.workspace_bytes(experts), forward_of(experts));
}

Timer same_bits_timer(const Model& model, const Batches& batches, const Experts& experts, double* first_us) {
  const auto read_probes = [&] {
    std::vector<Values> rows;
    for (const std::int64_t token : probes_of(batches))
      rows.push_back(token_row(batches.output, token, model.machine().stream()));
    return rows;
  };
  const std::vector<Values> before = read_probes();
  Timer timer =
      finite_timer(model, batches, scratch_of(model, batches.workspace_bytes(experts)), forward_of(experts), first_us);
  if (read_probes() != before) fail(ErrorCode::kDevice, "wrong result: a forced tile shape changes a token's bits");
  return timer;
}

}  // namespace moiety::bench
