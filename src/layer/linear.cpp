#include "moiety/linear.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "backends/backends.hpp"
#include "core/linear_runner.hpp"
#include "core/text.hpp"
#include "layer/checks/call_checks.hpp"
#include "layer/checks/linear_checks.hpp"
#include "layer/compute/adapted_linear.hpp"
#include "layer/compute/backward_pass.hpp"
#include "layer/compute/chunked_runner.hpp"
#include "layer/weight_updates.hpp"

namespace moiety {
namespace {

// The pool keeps the adapters of output i in the table of target i.
Target target_of(std::size_t output) { return static_cast<Target>(output); }

AdapterRules rules_of(const LinearShape& shape, std::vector<std::string> names, const Options& options) {
  std::vector<AdaptedMatrix> matrices(shape.outs.size());
  for (std::size_t i = 0; i < matrices.size(); ++i) matrices[i] = {target_of(i), {1, shape.outs[i], shape.in}};
  AdapterRules rules(matrices, shape.dtype, shape.device, options.max_rank);
  rules.output_names = std::move(names);
  return rules;
}

BackendChoice builtin_backend_for(const LinearShape& shape, const Options& options) {
  const BuiltinBackend& usual = shape.device.kind == DeviceKind::kCuda ? cuda_backend() : cpu_backend();
  const Projection outline{TensorView::contiguous(nullptr, shape.dtype, shape.device, {1, shape.outs[0], shape.in})};
  const std::string name = options.backend == "auto" ? usual.name() : options.backend;
  const std::array builtin{&cuda_backend(), &portable_cuda_backend(), &cpu_backend(), &reference_backend()};
  check_backend_name(name);
  if (std::ranges::count(builtin, name, &BuiltinBackend::name) == 0) {
    fail(ErrorCode::kUnsupported, "backend: '{}' runs experts, and a Linear needs a built-in back end", name);
  }
  return choose_backend(name, {.device = shape.device, .shared = {.down = outline}});
}

std::unique_ptr<LinearRunner> make_updater(const BackendChoice& choice, const LinearProblem& problem) {
  if (choice.builtin == &reference_backend()) return make_reference_updater(problem);
  return choice.builtin == &cpu_backend() ? make_cpu_updater(problem) : make_cuda_updater(problem);
}

}  // namespace

struct Linear::Impl {
  /// The arguments are checked. `weights` may be empty.
  Impl(const LinearShape& shape, std::span<const Projection> weights, const Options& options,
       std::vector<std::string> names)
      : choice(builtin_backend_for(shape, options)),
        state(rules_of(shape, std::move(names), options), options),
        problem{.shape = shape,
                .max_rank = options.max_adapters > 0 ? options.max_rank : 0,
                .threads = state.threads,
                .max_sms = state.max_sms,
                .faults = state.faults()} {
    for (int i = 0; i < problem.outputs(); ++i) problem.tables[i] = state.pool.table(target_of(i));
    updater = {make_updater(choice, problem), state.max_workspace_bytes};
    if (!weights.empty() && choice.builtin == &cuda_backend()) {
      fused = {make_cuda_product(problem, weights), state.max_workspace_bytes};
    }
    for (std::size_t i = 0; i < weights.size() && !fused; ++i) {
      runners.push_back(&products.emplace_back(state, weights[i], target_of(i), *choice.builtin).runner());
    }
    for (int i = 0; i < problem.outputs(); ++i) {
      updates_backward.emplace_back(state, *choice.builtin, target_of(i), TensorView());
      if (fused) fused_backward.emplace_back(state, *choice.builtin, target_of(i), weights[i].weight.select(0, 0));
    }
    forward_bytes(1);  // refuses a cap that no batch fits
  }

  std::size_t forward_bytes(std::int64_t tokens) const {
    if (fused) return fused.workspace_bytes(tokens);
    check_tokens(tokens, 0);
    if (tokens == 0) return 0;
    std::size_t bytes = 0;
    for (const AdaptedRunner* runner : runners) bytes = std::max(bytes, runner->capped_workspace_bytes(tokens));
    return bytes;
  }

  void check(const LinearBatch& batch) const {
    check_linear_batch(batch, problem.shape, state.pool.rules().output_names);
  }

  // The caller holds the `SwapLock`.
  SlotLookup checked_slots(const LinearBatch& batch) const {
    state.throw_faults();
    const SlotLookup slots = state.pool.lookup(batch);
    if (state.on_host()) check_adapter_ids(slots, batch.input.shape[0]);
    return slots;
  }

  auto backward_pass() const {
    return BackwardPass(state, *choice.builtin, 0, [this](std::int64_t tokens) {
      std::size_t bytes = 0;
      for (const DenseBackward& step : updates_backward) bytes = std::max(bytes, step.workspace_bytes(tokens));
      for (const DenseBackward& step : fused_backward) bytes = std::max(bytes, step.workspace_bytes(tokens));
      for (const AdaptedRunner* runner : runners) bytes = std::max(bytes, runner->backward_bytes(tokens));
      return bytes;
    });
  }

  // Each output has a step of its own, step(output, what to do, context), which adds to the input's gradient.
  template <class Step>
  void backward(const Saved& saved, const LinearBatch& batch, const LinearGradients& gradients, Workspace workspace,
                Stream stream, Step step) const {
    check_linear_gradients(batch, gradients, problem.shape, state.pool.rules().output_names);
    check_stamp(state, saved.stamp, 0, 0);
    const auto run = [&](Chunk chunk, const Batch& piece, const BackwardContext& context) {
      BackwardStep next{.batch = piece, .input_gradient = chunk.of(gradients.input)};
      for (int i = 0; i < problem.outputs(); ++i) {
        next.output_gradient = chunk.of(gradients.outputs[i]);
        if (!next.output_gradient.defined()) {
          clear_unreached(context, target_of(i));
          continue;
        }
        step(i, next, context);
        next.addend = next.input_gradient;
      }
      if (!next.addend.defined()) clear(next.input_gradient, stream);
    };
    const auto check_ids = [&] { check_adapter_ids(state.pool.lookup(batch), batch.input.shape[0]); };
    const BackwardContext context{.adapters = gradients.adapters, .workspace = workspace, .stream = stream};
    backward_pass().run(saved, {.input = batch.input, .adapters = batch.adapters}, context, check_ids, run);
  }

  void require_weights(const char* instead) const {
    if (fused || !products.empty()) return;
    fail(ErrorCode::kInvalidArgument, "this Linear was made without weights, so it has only {}", instead);
  }

  const BackendChoice choice;
  // `forward` uses one of these two. They come before `state`, whose destructor waits for the kernels that read their
  // copies of the weights.
  ChunkedRunner fused;
  std::deque<AdaptedLinear> products;
  LayerState state;
  LinearProblem problem;
  ChunkedRunner updater;
  std::vector<AdaptedRunner*> runners;
  std::deque<DenseBackward> fused_backward;  // these two for each output
  std::deque<DenseBackward> updates_backward;
};

Linear::Linear(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) { impl_->state.forwards.owner = impl_; }

Linear::Linear(const std::vector<Projection>& weights, const Options& options, std::vector<std::string> names)
    : Linear([&] {
        check_linear_options(options);
        names = names_of_outputs(weights.size(), std::move(names));
        return std::make_shared<Impl>(check_linear_weights(weights, names), weights, options, names);
      }()) {}

Linear Linear::from_shape(const LinearShape& shape, const Options& options, std::vector<std::string> names) {
  check_linear_options(options);
  names = names_of_outputs(shape.outs.size(), std::move(names));
  check_linear_shape(shape, names);
  return Linear(std::make_shared<Impl>(shape, std::span<const Projection>(), options, std::move(names)));
}

Linear::Linear(Linear&&) noexcept = default;
Linear& Linear::operator=(Linear&&) noexcept = default;
Linear::~Linear() = default;

void Linear::forward(const LinearBatch& batch, Workspace workspace, Stream stream) const {
  impl_->require_weights("add_update");
  if (batch.outputs_ready != nullptr) fail(ErrorCode::kInvalidArgument, "outputs_ready: it is for add_update");
  impl_->check(batch);
  const std::int64_t tokens = batch.input.shape[0];
  if (tokens == 0) return;
  workspace = align_workspace(workspace, impl_->forward_bytes(tokens), tokens);

  const SwapLock::Reading no_swaps(impl_->state.forwards, stream);
  const SlotLookup slots = impl_->checked_slots(batch);
  if (impl_->fused) return impl_->fused.run(batch, slots, workspace, stream);
  for (std::size_t i = 0; i < impl_->products.size(); ++i) {
    impl_->products[i].run({batch.input, batch.adapters, batch.outputs[i]}, workspace, stream);
  }
}

void Linear::add_update(const LinearBatch& batch, Workspace workspace, Stream stream) const {
  impl_->check(batch);
  const std::int64_t tokens = batch.input.shape[0];
  workspace = align_workspace(workspace, impl_->updater.workspace_bytes(tokens), tokens, "update_workspace_bytes");

  const SwapLock::Reading no_swaps(impl_->state.forwards, stream);
  const SlotLookup slots = impl_->checked_slots(batch);
  if (tokens == 0 || !slots.any()) return impl_->updater->wait_for_outputs(batch, stream);
  impl_->updater.run(batch, slots, workspace, stream);
}

std::size_t Linear::workspace_bytes(std::int64_t tokens) const {
  return with_room_to_align(std::max(impl_->forward_bytes(tokens), impl_->updater.workspace_bytes(tokens)));
}

std::size_t Linear::update_workspace_bytes(std::int64_t tokens) const {
  return with_room_to_align(impl_->updater.workspace_bytes(tokens));
}

Saved Linear::save() const { return {.stamp = stamp_of(impl_->state, 0)}; }

void Linear::backward(const Saved& saved, const LinearBatch& batch, const LinearGradients& gradients,
                      Workspace workspace, Stream stream) const {
  impl_->require_weights("backward_of_update");
  const auto run = [&](int output, const BackwardStep& step, const BackwardContext& context) {
    impl_->fused ? impl_->fused_backward[output].run(step, context) : impl_->runners[output]->backward(step, context);
  };
  impl_->backward(saved, batch, gradients, workspace, stream, run);
}

void Linear::backward_of_update(const Saved& saved, const LinearBatch& batch, const LinearGradients& gradients,
                                Workspace workspace, Stream stream) const {
  const auto run = [&](int output, const BackwardStep& step, const BackwardContext& context) {
    impl_->updates_backward[output].run(step, context);
  };
  impl_->backward(saved, batch, gradients, workspace, stream, run);
}

std::size_t Linear::backward_workspace_bytes(std::int64_t tokens) const {
  return impl_->backward_pass().workspace_bytes(tokens);
}

void Linear::weights_changed(Stream stream) {
  if (!impl_->fused) return change_weights(impl_->state, impl_->runners, {}, false, stream);
  const SwapLock::Changing between_forwards(impl_->state.forwards, stream);
  impl_->fused->weights_changed(stream);
}

bool Linear::release_quantized_weights(int output) {
  check_range("output", output, 0, impl_->problem.outputs() - 1);
  std::vector<const void*> released;
  if (!impl_->runners.empty()) impl_->runners[output]->release_quantized_weights(released);
  return !released.empty();
}

std::size_t Linear::copied_bytes() const {
  std::size_t bytes = impl_->fused ? impl_->fused->copied_bytes() : 0;
  for (const AdaptedRunner* runner : impl_->runners) bytes += runner->copied_bytes();
  return bytes;
}

AdapterPool& Linear::adapters() { return impl_->state.adapters; }
std::uint32_t Linear::take_faults(Stream stream) { return impl_->state.take_faults(stream); }
const LinearShape& Linear::shape() const { return impl_->problem.shape; }
Device Linear::device() const { return impl_->state.device(); }
const std::string& Linear::backend() const { return impl_->choice.name; }

}  // namespace moiety
