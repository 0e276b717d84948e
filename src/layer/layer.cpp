#include "moiety/layer.hpp"

#include <utility>

#include "core/field_checks.hpp"
#include "core/text.hpp"
#include "formats/formats.hpp"
#include "formats/model/layer_spec.hpp"
#include "layer/checks/setup_checks.hpp"
#include "layer/compute/block_backward.hpp"
#include "layer/compute/sharded_runner.hpp"
#include "layer/distributed/parallel_call.hpp"
#include "layer/distributed/parallel_checkpoint.hpp"
#include "layer/distributed/part.hpp"
#include "layer/loading.hpp"
#include "layer/own_workspace.hpp"
#include "layer/weight_updates.hpp"
#include "moiety/detail/adapter_files.hpp"
#include "moiety/detail/checkpoint.hpp"
#include "moiety/detail/copies.hpp"
#include "moiety/detail/failure.hpp"
#include "parallel/dispatch/registry.hpp"

namespace moiety {
namespace {

// The tensors do not show whether they are a slice of the shared expert or all of it. If every rank held all of it, the
// all-reduce would add it once for each rank, so the caller must say which it is.
void check_shared_is_sliced(const LayerWeights& weights, const LayerOptions& options, Shard slice) {
  if (!weights.shared.defined() || slice.count == 1 || options.shared_shard) return;
  fail(ErrorCode::kInvalidArgument,
       "shared_shard: with the same tokens on every rank, this one must hold slice {} of {} of the shared expert; set "
       "shared_shard to say that it does",
       slice.index, slice.count);
}

}  // namespace

struct Layer::Impl {
  Impl(formats::LoadedLayer layer, const LayerOptions& options)
      : storage(std::move(layer.storage)), spec(std::move(layer.spec)), block(layer.config, layer.weights, options) {
    if (spec != nullptr) release_repacked(block.chain.runners(), block.weights, storage);
    block.state.pool.origin = origin_of(spec.get(), options, block.weights.router.weight.shape[0]);
  }

  static std::unique_ptr<Impl> make(formats::LoadedLayer layer, const LayerOptions& options) {
    check_fields(options);
    check_layer(layer.config, layer.weights, options);
    keep_to_part(layer.weights, options);
    return std::make_unique<Impl>(std::move(layer), options);
  }

  /// The steps that loading a layer and making one from tensors share. `make(options, files)` builds the part of the
  /// layer that the options name, and fills `files` if ranks must compare a checkpoint. `count_experts()` gives the
  /// number of experts of the whole layer.
  template <class CountExperts, class Make>
  static std::unique_ptr<Impl> set_up(const LayerOptions& options, CountExperts count_experts, Make make) {
    std::optional<formats::CheckpointFiles> files;
    if (!options.parallel.any()) {
      check_parallel_options(options.parallel);
      std::unique_ptr<Impl> impl = make(options, files);
      join_adapter_group(impl->block.state, impl->block.config.experts.top_k,
                         files ? files->sample_of(impl->spec->local_experts) : 0);
      return impl;
    }
    const auto peers = std::make_shared<Peers>(options.parallel);
    return peers->together({}, [&] {
      check_parallel_options(options.parallel);
      const Placement placement(options.parallel.placement, count_experts(), *peers);
      const LayerOptions part = with_part_of_rank(options, *peers, placement);
      std::unique_ptr<Impl> impl = make(part, files);
      impl->parallel.emplace(impl->block, peers, placement, part, files ? files->conventions() : "checkpoint: none\n");
      if (files) compare_checkpoints(*files, *peers, placement, impl->block.state.threads);
      return impl;
    });
  }

  formats::LoadedFactors read_factors(const std::filesystem::path& folder, const AdapterLayout& layout) const {
    if (spec == nullptr) {
      fail(ErrorCode::kUnsupported,
           "{}: this layer was made from tensors, so it has no names to match a file's; load the adapter's tensors",
           folder.string());
    }
    return checked(formats::load_adapter(folder, *spec, layout, hashing_threads()), folder);
  }

  // Nothing, unless the processes will compare the adapter's fingerprint.
  std::optional<int> hashing_threads() const {
    const AdapterPool::Impl& pool = block.state.pool;
    return pool.holdings != nullptr ? std::optional(pool.threads) : std::nullopt;
  }

  formats::LoadedFactors checked(formats::LoadedFactors factors, const std::filesystem::path& folder) const {
    const AdapterPool::Impl& pool = block.state.pool;
    factors.adapter.origin = hashing_threads() ? pool.origin->with_whole(factors.fingerprint) : pool.origin;
    naming(folder, [&] { block.state.pool.rules().check(factors.adapter); });
    return factors;
  }

  void update_weights(std::span<const Transfer> transfers, bool counted, Stream stream) {
    block.state.pool.between_calls(
        [&] { change_weights(block.state, block.chain.runners(), transfers, counted, stream); });
  }

  std::optional<std::string> why_not_differentiable() const {
    if (parallel) return "it spans several ranks";
    return block.chain.routed().why_not_differentiable();
  }

  const BlockBackward& differentiable() const {
    require_backward(why_not_differentiable());
    return backward;
  }

  std::unique_lock<std::mutex> lock_workspace() {
    block.state.forwards.refuse_reentry();
    return std::unique_lock(*workspace_mutex);
  }

  std::vector<Tensor> storage;
  std::shared_ptr<const formats::LayerSpec> spec;  // null over the caller's weights
  MoeBlock block;
  BlockBackward backward{block};
  std::optional<ParallelBlock> parallel;
  RenewedInChild<std::mutex> workspace_mutex;
  OwnWorkspace workspace{block.state.device()};
};

Layer Layer::load(const std::filesystem::path& folder, int index, const LoadOptions& options) {
  const auto load_part = [&](const LayerOptions& part, std::optional<formats::CheckpointFiles>& files) {
    formats::LayerRequest request = request_for(index, options, part);
    request.folder = folder;
    if (part.parallel.any() || part.adapter_group != nullptr) {
      request.opened = &files.emplace(folder, index, options.quantize).stored();
    }
    formats::LoadedLayer layer = formats::load_layer(request);
    layer.config.experts.no_combine = options.no_combine;
    return Impl::make(std::move(layer), part);
  };
  return Layer(Impl::set_up(
      options, [&] { return formats::count_experts(folder); }, load_part));
}

Layer detail::Checkpoint::load_layer(int index, const LoadOptions& options) {
  formats::LayerRequest request = request_for(index, options, options);
  request.opened = stored_.get();
  return Layer(Layer::Impl::make(formats::load_layer(request), options));
}

Layer::Layer(const LayerConfig& config, const LayerWeights& weights, const LayerOptions& options)
    : Layer(Impl::set_up(
          options,
          [&] {
            check_range("router.weight's number of experts", weights.router.weight.shape[0], 1, kMaxExperts);
            return static_cast<int>(weights.router.weight.shape[0]);
          },
          [&](const LayerOptions& part, std::optional<formats::CheckpointFiles>& /*files*/) {
            if (options.parallel.any()) check_shared_is_sliced(weights, options, *part.shared_shard);
            return Impl::make({.config = config, .weights = weights}, part);
          })) {}

Layer::Layer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) { impl_->block.state.forwards.owner = impl_; }
Layer::Layer(Layer&&) noexcept = default;
Layer& Layer::operator=(Layer&&) noexcept = default;
Layer::~Layer() = default;

LoadedAdapter Layer::load_adapter(const std::filesystem::path& folder, std::optional<int> id,
                                  const AdapterLayout& layout, Stream stream) {
  AdapterPool::Impl& pool = impl_->block.state.pool;
  formats::LoadedFactors factors = pool.together(stream, [&] { return impl_->read_factors(folder, layout); });
  const auto store = [&] { return pool.together(stream, [&] { return pool.store(id, factors.adapter, stream); }); };
  return {naming(folder, store), std::move(factors.notes)};
}

HostAdapter Layer::read_adapter(const std::filesystem::path& folder, const AdapterLayout& layout) const {
  formats::LoadedFactors factors = impl_->read_factors(folder, layout);
  return {factors.adapter, std::move(factors.storage), std::move(factors.notes)};
}

HostAdapter detail::AdapterFiles::read(const Layer& layer) {
  const Layer::Impl& impl = *layer.impl_;
  formats::LoadedFactors factors =
      impl.checked(formats::read_layer_of(*stored_, *impl.spec, impl.hashing_threads()), folder_);
  return {factors.adapter, std::move(factors.storage), std::move(factors.notes)};
}

HostAdapter Layer::part_of(const Adapter& whole, Stream stream) const {
  if (impl_->spec == nullptr) {
    fail(ErrorCode::kUnsupported, "part_of: this layer was made from tensors; cut the adapter as you cut those");
  }
  return moiety::part_of(whole, *impl_->spec, impl_->block.state.pool, stream);
}

std::size_t Layer::workspace_bytes(std::int64_t tokens) const {
  return impl_->parallel ? impl_->parallel->workspace_bytes(tokens) : impl_->block.workspace_bytes(tokens);
}

void Layer::forward(const LayerBatch& batch, Workspace workspace, Stream stream) const {
  if (impl_->parallel) {
    PendingCall::Impl call(*impl_->parallel, stream, true);
    call.dispatch(batch, workspace);
    return call.combine();
  }
  with_adapter_group(impl_->block.state, stream, [&] {
    impl_->block.check_forward(batch);
    impl_->block.forward(batch, workspace, stream);
  });
}

void Layer::forward(const LayerBatch& batch, Stream stream) {
  const bool capturing = runtime_of(device()).is_capturing(stream);
  if (impl_->parallel && !capturing) return forward(batch, {}, stream);  // in memory that the group's layers share
  const auto in_own_workspace = [&] {
    if (!impl_->parallel) impl_->block.check_forward(batch);
    const std::size_t bytes = workspace_bytes(batch.input.shape[0]);
    const std::unique_lock lock = impl_->lock_workspace();
    const Workspace own = impl_->workspace.for_call(bytes, stream);
    impl_->parallel ? forward(batch, own, stream) : impl_->block.forward(batch, own, stream);
  };
  impl_->parallel ? in_own_workspace() : with_adapter_group(impl_->block.state, stream, in_own_workspace);
}

PendingCall Layer::dispatch(const LayerBatch& batch, Workspace workspace, Stream stream) const {
  if (!impl_->parallel) {
    forward(batch, workspace, stream);
    return PendingCall(nullptr);
  }
  auto call = std::make_unique<PendingCall::Impl>(*impl_->parallel, stream, false);
  call->dispatch(batch, workspace);
  return PendingCall(std::move(call));
}

void detail::Failure::report(const ParallelOptions& options, const std::string& reason, Stream stream) noexcept {
  try {
    if (options.any()) Peers(options).report(reason, stream);
  } catch (const std::exception&) {
    // The groups cannot carry the report, so the other ranks find out by their time-out.
  }
}

std::uint64_t detail::Failure::headers_sent() { return Handshake::started_by_this_thread(); }

PendingCall detail::Failure::decline(const Layer& layer, const std::string& reason, Stream stream, bool whole) {
  if (!layer.impl_->parallel) fail(ErrorCode::kInvalidArgument, "{}", reason);
  auto call = std::make_unique<PendingCall::Impl>(*layer.impl_->parallel, stream, whole);
  call->decline(std::make_exception_ptr(Error(ErrorCode::kInvalidArgument, reason)));
  if (whole) call->combine();
  return PendingCall(std::move(call));
}

void Layer::reserve(std::int64_t tokens) {
  const std::unique_lock lock = impl_->lock_workspace();
  impl_->workspace.reserve(workspace_bytes(tokens));
}

void Layer::route(const LayerBatch& batch, Workspace workspace, Stream stream) const {
  impl_->block.route(batch, workspace, stream);
}

std::optional<std::string> Layer::why_not_differentiable() const { return impl_->why_not_differentiable(); }

std::size_t Layer::saved_bytes(std::int64_t tokens) const { return impl_->differentiable().saved_bytes(tokens); }

Saved Layer::forward_for_backward(const LayerBatch& batch, Workspace saved_memory, Workspace workspace,
                                  Stream stream) const {
  return impl_->differentiable().forward(batch, saved_memory, workspace, stream);
}

std::size_t Layer::backward_workspace_bytes(std::int64_t tokens) const {
  return impl_->differentiable().workspace_bytes(tokens);
}

void Layer::backward(const Saved& saved, const LayerBatch& batch, const LayerGradients& gradients, Workspace workspace,
                     Stream stream) const {
  impl_->differentiable().backward(saved, batch, gradients, workspace, stream);
}

void Layer::logits(const Saved& saved, const TensorView& logits, Stream stream) const {
  impl_->differentiable().logits(saved, logits, stream);
}

std::size_t Layer::bytes() const {
  std::size_t sum = impl_->block.bytes() + (impl_->parallel ? impl_->parallel->bytes() : 0);
  for (const Tensor& tensor : impl_->storage) sum += tensor.bytes();
  return sum;
}

std::uint32_t Layer::take_faults(Stream stream) { return impl_->block.state.take_faults(stream); }

void Layer::update_weights(std::span<const WeightUpdate> updates, Stream stream) {
  const StagedUpdates staged = stage_updates(updates, device(), stream);
  impl_->update_weights(staged.transfers, true, stream);
}

void detail::Copies::follow(Layer& layer, Stream stream) { layer.impl_->update_weights({}, false, stream); }

AdapterPool& Layer::adapters() { return impl_->block.state.adapters; }
const LayerConfig& Layer::config() const { return impl_->block.config; }
const LayerWeights& Layer::weights() const { return impl_->block.weights; }
void Layer::weights_changed(Stream stream) { update_weights({}, stream); }
Device Layer::device() const { return impl_->block.state.device(); }
const std::string& Layer::backend() const { return impl_->block.chain.backend().name; }
std::size_t Layer::copied_bytes() const { return impl_->block.chain.copied_bytes(); }

}  // namespace moiety
