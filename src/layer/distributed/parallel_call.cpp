#include "layer/distributed/parallel_call.hpp"

#include <algorithm>
#include <utility>

#include "core/text.hpp"
#include "parallel/dispatch/dispatchers.hpp"

namespace moiety {
namespace {

std::string message_of(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return error.what();
  }
}

Chunk half_of(std::int64_t tokens, int half, int halves) {
  const std::int64_t first = ceil_div(tokens, halves);
  return half == 0 ? Chunk{0, first} : Chunk{first, tokens - first};
}

Batch part_of(Batch batch, Chunk chunk, int halves) {
  if (halves == 1) return batch;
  for (TensorView* view : {&batch.input, &batch.routing.ids, &batch.routing.weights, &batch.adapters.ids, &batch.output,
                           &batch.shared_weights}) {
    *view = chunk.of(*view);
  }
  batch.expected_pairs = ceil_div(batch.expected_pairs, halves);
  return batch;
}

}  // namespace

PendingCall::PendingCall(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
PendingCall::PendingCall(PendingCall&&) noexcept = default;
PendingCall& PendingCall::operator=(PendingCall&&) noexcept = default;
PendingCall::~PendingCall() = default;

void PendingCall::run_experts() {
  if (impl_ != nullptr) impl_->run_experts();
}

void PendingCall::combine() {
  if (impl_ != nullptr) impl_->combine();
}

PendingCall::Impl::Impl(const ParallelBlock& parallel, Stream stream, bool whole)
    : with_(parallel),
      block_(parallel.block),
      peers_(*parallel.peers),
      stream_(stream),
      whole_(whole),
      captured_(runtime_of(block_.state.device()).is_capturing(stream)),
      memory_(peers_.pool(), stream) {
  block_.state.forwards.refuse_reentry();
  if (whole) whole_turn_.emplace(peers_);
  peers_.check();
  if (!captured_) earlier_fault_ = block_.state.take_earlier_fault();
}

// A call that is dropped half-way is finished here, because the other ranks wait for this one's results, and transfers
// may still be using its memory.
PendingCall::Impl::~Impl() {
  try {
    if (next_ == Next::kExperts || next_ == Next::kCombine) combine();
  } catch (const std::exception& error) {
    // A destructor cannot throw. Once the communicators are aborted, the next call reports the error.
    if (next_ != Next::kNothing) peers_.abort(error.what());
  }
}

template <class Work>
void PendingCall::Impl::in_step(Next then, Work step) {
  const Peers::Turn turn(peers_, true);
  const bool was_open = std::exchange(next_, Next::kNothing) != Next::kDispatch;
  if (was_open) --peers_.open_calls;
  try {
    const SwapLock::Reading no_swaps(block_.state.forwards, stream_);
    step();
  } catch (const SharedError&) {
    throw;
  } catch (const std::exception& error) {
    peers_.abort(error.what());
    throw;
  }
  // On the host the only fault is an overflow. All calls of the layer share the flags and the next step may be another
  // call's, so this one takes them now.
  if (block_.state.on_host() && block_.state.faults()->take() != 0) overflowed_ = true;
  next_ = then;
  if (!was_open && !whole_) peers_.last_opened = number_;
  if (then != Next::kNothing) ++peers_.open_calls;
}

void PendingCall::Impl::take_memory(std::int64_t tokens) {
  const DispatchNeeds needs = with_.needs(tokens);
  const std::size_t bytes = with_.runner_bytes(tokens, needs);
  scratch_ = with_.take_scratch(memory_.allocator(), tokens);
  scratch_.block.chain.runner = {memory_.take(bytes), bytes};
  planned_ = needs;
  if (!handshake_) handshake_.emplace(peers_, memory_.allocator(), stream_, block_.state.threads);
}

void PendingCall::Impl::route(const LayerBatch& batch, Workspace workspace) {
  with_.check(batch, captured_);
  const std::int64_t tokens = batch.input.shape[0];
  if (workspace.data != nullptr) {
    memory_.use(align_workspace(workspace, with_.workspace_bytes(tokens) - Arena::kAlignment, tokens));
  }
  take_memory(tokens);
  const SwapLock::Reading no_swaps(block_.state.forwards, stream_);
  // The header then travels while the router runs. With the same tokens on every rank it must wait, since it holds a
  // fingerprint of the routing.
  if (!with_.same_tokens) announce(tokens);
  batch_ = block_.routed_batch(batch, scratch_.block, stream_);
  token_counts_.assign(batch.token_counts.begin(), batch.token_counts.end());
  given_routing_ = batch.replay.ids.defined() || batch.router_logits.defined();
}

void PendingCall::Impl::announce(std::int64_t tokens) {
  if (announced_) return;
  const AdapterPool::Impl& pool = block_.state.pool;
  if (!whole_ && peers_.open_calls > 0) number_ = peers_.last_opened + 1;
  must_read_verdict_ = !captured_ && with_.waits_for_host();
  Header header{.flags = must_read_verdict_ ? Header::kStops : Header::kCommitted};
  header[Topic::kStep] = static_cast<std::uint64_t>(whole_ ? Step::kWholeCall : Step::kDispatch);
  header[Topic::kLayout] = peers_.layout;
  header[Topic::kOpenCall] = number_;
  header[Topic::kLayer] = peers_.layer;
  if (with_.problem().options.dispatcher == "auto" && tokens > with_.capacity) header.flags |= Header::kTooLong;

  std::optional<BatchFingerprinting> batch;
  if (with_.same_tokens) {
    header[Topic::kTokens] = tokens;
    for (const std::int64_t count : token_counts_)
      header[Topic::kTokenCounts] = mix(header[Topic::kTokenCounts], count);
    // Fully sharded adapters all-reduce only in a call that has adapter ids, so all ranks must pass ids or none. That
    // holds by itself where `assign` runs, since it always makes ids.
    const bool ids_matter = with_.problem().options.fully_sharded_adapters && !with_.assigns;
    header[Topic::kHasAdapterIds] = ids_matter && pool.lookup(batch_).any() ? 1 : 0;
    // Routing weights that the router computed are left out. Different processors may round them differently, which
    // does no harm.
    batch = {.input = HashedValues(batch_.input),
             .experts = ExpertLookup({.routing = batch_.routing}, block_.experts()),
             .weights = given_routing_ ? Strided(batch_.routing.weights) : Strided(),
             .slots = pool.lookup(batch_),
             .tokens = static_cast<int>(tokens),
             .top_k = with_.problem().config.top_k};
  }
  handshake_->start(pool.holdings->stamping(header), batch);
  announced_ = true;
}

void PendingCall::Impl::announce_later_step(Step step) {
  must_read_verdict_ = !captured_ && peers_.synchronous();
  Header header{.flags = Header::kCommitted};
  header[Topic::kStep] = static_cast<std::uint64_t>(step);
  header[Topic::kLayout] = peers_.layer;
  header[Topic::kOpenCall] = number_;
  handshake_->start({.header = header});
}

void PendingCall::Impl::settle() {
  handshake_->finish();
  if (!std::exchange(must_read_verdict_, false)) return;
  const Header all = handshake_->read();
  if (all.verdict.differs()) peers_.raise(all.verdict, {}, stream_);
  over_capacity_ = (all.flags & Header::kTooLong) != 0;
}

void PendingCall::Impl::dispatch(const LayerBatch& batch, Workspace workspace) {
  const Peers::Turn turn(peers_);
  try {
    route(batch, workspace);
  } catch (const std::exception&) {
    return decline(std::current_exception());
  }
  in_step(Next::kExperts, [&] {
    announce(batch.input.shape[0]);
    // If the call's only transfer is the sum after the experts, the header may travel until then.
    const bool sums_later = whole_ && with_.same_tokens && with_.experts_transfer_nothing();
    if (must_read_verdict_ || !sums_later) settle();
    start_trips();
  });
}

void PendingCall::Impl::decline(const std::exception_ptr& reason) {
  if (with_.same_tokens && !captured_) peers_.report(message_of(reason), stream_);
  if (with_.same_tokens || captured_) std::rethrow_exception(reason);
  declined_ = reason;
  in_step(Next::kExperts, [&] {
    take_memory(0);
    announce(0);
    const TensorView none =
        TensorView::contiguous(nullptr, with_.problem().dtype, peers_.device(), {0, block_.hidden()});
    batch_ = block_.routed_batch({.input = none, .output = none}, scratch_.block, stream_);
    settle();
    start_trips();
  });
}

void PendingCall::Impl::start_trips() {
  if (with_.assigns) with_.assign(batch_, scratch_, stream_);
  const std::int64_t pairs = std::max<std::int64_t>(batch_.input.shape[0], 1) * with_.problem().config.top_k;
  batch_.expected_pairs = with_.same_tokens ? ceil_div(pairs, peers_.expert_ranks) : pairs;
  batch_.expert_map = {};

  // With the same tokens on every rank, the whole chain runs where the batch is delivered.
  const ExpertChain::Scratch& scratch = scratch_.block.chain;
  const bool travels = !with_.same_tokens;
  const Batch routed = travels ? block_.chain.project_in(batch_, scratch, stream_) : batch_;
  const TensorView addend = dispatcher_adds_shared() ? scratch.partial : TensorView();
  const bool overlaps = with_.problem().options.overlap != Overlap::kNone;
  if (travels && !overlaps) block_.chain.run_shared_early(batch_, scratch, stream_);
  for (int half = 0; half < with_.halves; ++half) {
    const Chunk chunk = half_of(routed.input.shape[0], half, with_.halves);
    trips_[half] = with_.dispatcher().dispatch({.problem = with_.problem(),
                                                .batch = part_of(routed, chunk, with_.halves),
                                                .addend = chunk.of(addend),
                                                .token_counts = token_counts_,
                                                .stream = stream_,
                                                .allocate = memory_.allocator(),
                                                .run_experts = [this](const Batch& batch) { run_delivered(batch); },
                                                .over_capacity = over_capacity_});
    if (travels && overlaps && half == 0) block_.chain.run_shared_early(batch_, scratch, stream_);
  }
}

bool PendingCall::Impl::dispatcher_adds_shared() const {
  return !with_.same_tokens && !block_.chain.is_latent() && with_.dispatcher().adds_addend();
}

void PendingCall::Impl::run_delivered(Batch batch) {
  const std::int64_t rows = batch.input.shape[0];
  if (rows == 0) return;
  const bool slabs = batch.slab_counts.defined();
  batch.expert_map = slabs ? TensorView() : with_.problem().expert_map;
  with_.check_delivered(batch);
  if (with_.same_tokens) {
    if (slabs || rows > batch_.input.shape[0]) {
      fail(ErrorCode::kInvalidArgument, "dispatcher: with the same tokens on every rank, it must deliver just those");
    }
    return block_.chain.run(batch, scratch_.block.chain, stream_);
  }
  if (rows > planned_.rows || slabs != planned_.slabs) {
    const std::size_t bytes = block_.chain.routed().capped_workspace_bytes(rows, {.slabs = slabs});
    if (bytes > scratch_.block.chain.runner.bytes) scratch_.block.chain.runner = {memory_.take(bytes), bytes};
  }
  block_.chain.routed().run(batch, scratch_.block.chain.runner, stream_);
}

void PendingCall::Impl::run_experts() {
  if (next_ != Next::kExperts) fail(ErrorCode::kInvalidArgument, "this call is past its experts");
  in_step(Next::kCombine, [&] {
    if (!whole_) announce_later_step(Step::kRunExperts);
    if (!with_.experts_transfer_nothing()) settle();
    for (int half = 0; half < with_.halves; ++half) {
      run_delivered(trips_[half]->receive());
      settle();
      trips_[half]->send_back();
    }
  });
}

void PendingCall::Impl::spoil_output() const {
  // A reduce-scatter gives this rank a run of the tokens.
  const std::int64_t first = token_counts_.empty() ? 0 : sum_of(std::span(token_counts_).first(peers_.rank()));
  handshake_->spoil(batch_.output, with_.assigns ? scratch_.bad_tokens + first : nullptr);
}

void PendingCall::Impl::combine() {
  if (next_ == Next::kExperts) run_experts();
  if (next_ != Next::kCombine) fail(ErrorCode::kInvalidArgument, "this call has ended");
  in_step(Next::kNothing, [&] {
    if (!whole_ && with_.combine_transfers()) announce_later_step(Step::kCombine);
    settle();
    for (int half = 0; half < with_.halves; ++half) trips_[half]->finish();
    if (!with_.same_tokens && !dispatcher_adds_shared()) {
      block_.chain.finish(batch_, scratch_.block.chain, true, stream_);
    }
    spoil_output();
  });
  if (declined_) std::rethrow_exception(declined_);
  if (overflowed_) {
    fail(ErrorCode::kInvalidArgument,
         "peer_capacity: more tokens go to one rank, or to one expert, than it has room for; their outputs are NaN");
  }
  if (!earlier_fault_.empty()) fail(ErrorCode::kInvalidArgument, "{}. This call has run", earlier_fault_);
}

}  // namespace moiety
