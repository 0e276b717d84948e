// The suite `training`: a forward that saves, and its backward to the input, the routing weights and the adapters.
#include "bench/check.hpp"
#include "bench/gradient_check.hpp"
#include "bench/suites.hpp"
#include "bench/timing.hpp"
#include "core/runtime.hpp"

namespace moiety::bench {
namespace {

constexpr std::uint64_t kGradientSeed = 1001;

Tensor bytes_on(const Machine& machine, std::size_t bytes) {
  return {DType::kU8, machine.device(), {static_cast<std::int64_t>(bytes)}};
}

Workspace as_workspace(const Tensor& tensor) { return {tensor.view().data, tensor.bytes()}; }

// The batches take turns at the saved memory and at the gradients, so those are the last batch's in the end.
class Steps {
 public:
  Steps(const Model& model, const Experts& experts, const Batches& batches, std::span<const int> slots)
      : machine_(model.machine()),
        experts_(experts),
        saved_(bytes_on(machine_, experts.saved_bytes(batches.tokens))),
        workspace_(bytes_on(machine_, std::max(experts.workspace_bytes(batches.tokens),
                                               experts.backward_workspace_bytes(batches.tokens)))),
        given_(machine_.random(model.dtype(), {batches.tokens, model.shape().hidden}, 1, kGradientSeed)) {
    for (std::size_t index = 0; index < slots.size(); ++index) {
      AdapterGradients& wanted = adapters_.emplace_back(AdapterGradients{slots[index]});
      for (const Target target : {Target::kGate, Target::kUp, Target::kDown}) {
        const Lora& lora = model.adapter(static_cast<int>(index))[target];
        wanted.factors[target] = {room_like(lora.a), room_like(lora.b)};
      }
    }
    gradients_ = {.output = given_,
                  .input = room_like(given_),
                  .routing_weights = room_like(batches[0].routing.weights),
                  .adapters = adapters_};
  }

  Saved forward(const Batch& batch) const {
    return experts_.forward_for_backward(batch, as_workspace(saved_), as_workspace(workspace_), machine_.stream());
  }
  void backward(const Saved& saved, const Batch& batch) const {
    experts_.backward(saved, batch, gradients_, as_workspace(workspace_), machine_.stream());
  }
  void poison() const {
    const Runtime& runtime = runtime_of(machine_.device());
    for (const Tensor& tensor : results_) runtime.fill(tensor.view().data, 0xFF, tensor.bytes(), machine_.stream());
    for (const Tensor& tensor : {saved_, workspace_})
      runtime.fill(tensor.view().data, 0xFF, tensor.bytes(), machine_.stream());
  }

  const Gradients& gradients() const { return gradients_; }
  std::size_t saved_bytes() const { return saved_.bytes(); }
  std::size_t workspace_bytes() const { return workspace_.bytes(); }

 private:
  TensorView room_like(const TensorView& view) {
    return results_.emplace_back(view.dtype, view.device, std::span(view.shape).first(view.ndim));
  }

  const Machine& machine_;
  const Experts& experts_;
  Tensor saved_;
  Tensor workspace_;
  Tensor given_;
  std::vector<Tensor> results_;
  std::vector<AdapterGradients> adapters_;
  Gradients gradients_;
};

void measure_steps(const Model& model, const Experts& experts, std::span<const int> slots, const Results& results,
                   Row& row) {
  constexpr int kRounds = 7;
  const Batches batches(model, row.tokens, slots);
  const Steps steps(model, experts, batches, slots);
  const auto forward = [&](const Batch& batch, Workspace /*workspace*/, Stream /*stream*/) { steps.forward(batch); };
  std::vector<Timer> timers{checked_timer(model, batches, 0, forward)};

  const Timer replay = model.machine().record([&] {
    for (std::int64_t index = 0; index < batches.count; ++index)
      steps.backward(steps.forward(batches[index]), batches[index]);
  });
  check_gradients(model, batches, steps.gradients(), [&] {
    steps.poison();
    replay();
  });
  timers.emplace_back([&] { return replay() / static_cast<double>(batches.count); });

  const RateTimers* in_turn = results.rate_timers;
  if (in_turn != nullptr) timers.insert(timers.end(), {in_turn->byte, in_turn->operation});
  const std::vector<double> times = interleaved_medians(timers, kRounds);
  const Rates rates = in_turn != nullptr ? in_turn->rates(times[2], times[3]) : results.report.rates;
  // With frozen weights, the backward has one product for each of the forward's.
  row.floor_us = 2 * batches.floor_us(model, rates);
  row.forward_us = times[0];
  row.time_us = times[1];
  row.saved_bytes = steps.saved_bytes();
  row.workspace_bytes = steps.workspace_bytes();
}

}  // namespace

void measure_training(const Model& model, TokenCounts token_counts, Results& results) {
  Options options = model.options(kAdapters);
  options.max_rank = kRank;
  Experts experts(model.config(), model.weights(), {}, options);
  const std::vector<int> slots = model.load_adapters(experts.adapters());
  for (const std::int64_t tokens : token_counts) {
    for (const int adapters : {1, kAdapters}) {
      Row row{.shape = model.shape().name, .tokens = tokens, .adapters = adapters};
      row.error = error_of([&] { measure_steps(model, experts, std::span(slots).first(adapters), results, row); });
      results.add(row);
    }
  }
}

}  // namespace moiety::bench
