// Tokens as packed rows: between ranks, and into slabs.
#include <algorithm>

#include "core/text.hpp"
#include "parallel/agreement/peers.hpp"
#include "parallel/dispatch/dispatchers.hpp"

namespace moiety {
namespace {

constexpr std::int64_t kMaxPairs = std::numeric_limits<int>::max();

int tokens_of(const DispatchCall& call) { return static_cast<int>(call.batch.input.shape[0]); }

// Back ends and kernels number pairs in 32 bits.
void check_rows(std::int64_t rows, int top_k) {
  if (rows <= kMaxPairs / (top_k + 1)) return;
  fail(ErrorCode::kInvalidArgument, "a rank would have {} rows, and the limit is {}: lower the capacity or the batch",
       rows, kMaxPairs / (top_k + 1));
}

Binning binning_of(const DispatchProblem& problem, const DispatchCall& call, const TensorView& bin_of, int bins) {
  return {.ids = Strided(call.batch.routing.ids),
          .bin_of = static_cast<const std::int32_t*>(bin_of.data),
          .id_count = static_cast<int>(bin_of.shape[0]),
          .tokens = tokens_of(call),
          .top_k = problem.config.top_k,
          .bins = bins,
          .capacity = kMaxPairs,
          .faults = FaultFlags::at(problem.faults)};
}

// Packs each token to its positions in `binning`, or without any to the row of its own number.
Packing packing_of(const DispatchCall& call, const RowFormat& format, const Binning& binning, std::byte* rows) {
  return {.format = format,
          .input = Strided(call.batch.input),
          .ids = binning.ids,
          .weights = Strided(call.batch.routing.weights),
          .slots = Strided(call.batch.adapters.ids),
          .tokens = binning.tokens,
          .targets = binning.positions == nullptr ? 1 : binning.top_k,
          .positions = binning.positions,
          .rows = rows,
          .counts = binning.counts};
}

Summation summation_of(const DispatchCall& call, const TensorView& rows, const Binning& binning) {
  return {.rows = Strided(rows),
          .positions = binning.positions,
          .terms = binning.top_k,
          .addend = Strided(call.addend),
          .output = Strided(call.batch.output),
          .tokens = binning.tokens,
          .hidden = static_cast<int>(rows.shape[1])};
}

// The received rows as a batch. Its ids and routing weights are strided views into the rows' labels, and its output
// overwrites its input.
Batch batch_of(const DispatchCall& call, const RowFormat& format, std::byte* rows, const TensorView& values) {
  const auto field = [&](int offset, DType dtype, int columns) {
    TensorView view = TensorView::contiguous(rows + offset, dtype, values.device, {values.shape[0], columns});
    view.strides[0] = format.bytes / size_of(dtype);
    return view;
  };
  Batch batch{.input = values, .output = values, .expected_pairs = call.batch.expected_pairs};
  if (format.top_k > 0) {
    batch.routing = {field(format.ids, DType::kI32, format.top_k), field(format.weights, DType::kF32, format.top_k)};
  }
  if (call.batch.adapters.ids.defined()) batch.adapters.ids = field(format.slot, DType::kI32, 1).select(1, 0);
  return batch;
}

class RowExchange final : public Dispatcher {
 public:
  RowExchange(DispatchProblem its_problem, Reach reach)
      : problem(std::move(its_problem)),
        group(*problem.group),
        everyone(reach == Reach::kEveryRank),
        format(problem.options.payload, problem.dtype, problem.hidden, problem.config.top_k),
        plain(format.payload == Payload::kPlain),
        result_bytes(plain ? format.bytes : RowFormat(Payload::kPlain, problem.dtype, problem.hidden, 0).scales),
        fixed_rows(everyone || problem.options.peer_capacity == 0
                       ? problem.options.capacity
                       : std::min(problem.options.capacity, problem.options.peer_capacity)) {
    check_rows(std::int64_t{fixed_rows} * group.size(), format.top_k);
  }

  struct Buffers {
    std::byte* outgoing;  // the tokens, and later their results
    std::byte* incoming;
    std::byte* values;  // what the experts read and write
  };

  void take_lists(const Allocate& allocate, std::int64_t tokens, Binning& binning) const {
    if (everyone) return;
    binning.positions = take<std::int32_t>(allocate, tokens * format.top_k);
    binning.counts = take<std::int32_t>(allocate, group.size());
  }

  Buffers take_buffers(const Allocate& allocate, std::int64_t sent, std::int64_t received) const {
    Buffers buffers{take<std::byte>(allocate, sent * std::max(format.bytes, result_bytes)),
                    take<std::byte>(allocate, received * format.bytes)};
    buffers.values = plain ? buffers.incoming : take<std::byte>(allocate, received * result_bytes);
    return buffers;
  }

  std::unique_ptr<Trip> dispatch(const DispatchCall& call) const override;

  DispatchNeeds needs(std::int64_t tokens) const override {
    DispatchNeeds needs{.rows = std::int64_t{fixed_rows} * group.size()};
    Binning binning;
    take_lists(counter_of(needs.workspace_bytes), tokens, binning);
    take_buffers(counter_of(needs.workspace_bytes), needs.rows, needs.rows);
    return needs;
  }

  std::int64_t most_tokens(bool captured) const override {
    return fixed_rows > 0 ? problem.options.capacity : Dispatcher::most_tokens(captured);
  }
  bool adds_addend() const override { return true; }

  const DispatchProblem problem;
  Communicator& group;
  const bool everyone;
  const RowFormat format;
  const bool plain;
  const int result_bytes;  // from one row to the next
  const int fixed_rows;    // of each message; 0 if they vary
};

class RowTrip final : public Trip {
 public:
  RowTrip(const RowExchange& exchange, const DispatchCall& call)
      : with_(exchange),
        call_(call),
        launch_(launch_of(exchange.problem, call.stream)),
        binning_(binning_of(exchange.problem, call, exchange.problem.owners, exchange.group.size())),
        sent_(exchange.group.size(), exchange.fixed_rows),
        received_(sent_) {
    binning_.once = true;
    with_.take_lists(call.allocate, binning_.tokens, binning_);
    if (with_.fixed_rows > 0) {
      binning_.capacity = with_.fixed_rows;
      if (!with_.everyone) run_kernel(binning_, launch_);
      expect_pairs(call.batch.expected_pairs * with_.group.size());
    } else {
      exchange_counts();
    }

    buffers_ = with_.take_buffers(call.allocate, sum_of(sent_), sum_of(received_));
    Packing packing = packing_of(call, with_.format, binning_, buffers_.outgoing);
    packing.bins = with_.fixed_rows == 0 ? 0 : with_.everyone ? 1 : binning_.bins;
    packing.capacity = with_.fixed_rows;
    run_kernel(packing, launch_);
    ticket_ = with_.group.start_exchange(messages_of(buffers_.outgoing, sent_, with_.format.bytes, with_.everyone),
                                         messages_of(buffers_.incoming, received_, with_.format.bytes), call.stream);
  }

  Batch receive() override {
    with_.group.wait(ticket_, call_.stream);
    const TensorView values = rows_at(with_.problem, buffers_.values, sum_of(received_), with_.result_bytes);
    if (!with_.plain) {
      run_kernel(Unpacking{with_.format, buffers_.incoming, static_cast<int>(values.shape[0]), Strided(values)},
                 launch_);
    }
    return batch_of(call_, with_.format, buffers_.incoming, values);
  }

  void send_back() override {
    ticket_ = with_.group.start_exchange(messages_of(buffers_.values, received_, with_.result_bytes),
                                         messages_of(buffers_.outgoing, sent_, with_.result_bytes), call_.stream);
  }

  void finish() override {
    with_.group.wait(ticket_, call_.stream);
    Summation sum =
        summation_of(call_, rows_at(with_.problem, buffers_.outgoing, sum_of(sent_), with_.result_bytes), binning_);
    if (with_.everyone) {
      sum.terms = with_.group.size();
      sum.term_stride = static_cast<int>(sent_.front());
    }
    run_kernel(sum, launch_);
  }

 private:
  enum Field { kTokens, kPairs, kFields };  // of a rank's counts; its rows for each rank follow

  void exchange_counts() {
    Communicator& group = with_.group;
    const int length = kFields + (with_.everyone ? 0 : group.size());
    auto* own = take<std::int32_t>(call_.allocate, length);
    const std::int32_t fields[kFields] = {binning_.tokens, static_cast<std::int32_t>(call_.batch.expected_pairs)};
    write_bytes(group, own, fields, sizeof(fields), call_.stream);
    if (!with_.everyone) {
      Binning counting = binning_;
      counting.positions = nullptr;
      binning_.totals = counting.counts = own + kFields;
      run_kernel(counting, launch_);
      run_kernel(binning_, launch_);
    }
    std::vector<std::int32_t> counts(std::int64_t{length} * group.size());
    auto* all = take<std::int32_t>(call_.allocate, std::ssize(counts));
    group.wait(start_gather(group, all, own, length * sizeof(std::int32_t), call_.stream), call_.stream);
    read_bytes(group, counts.data(), all, counts.size() * sizeof(std::int32_t), call_.stream);

    const auto field = [&](int rank, int index) { return counts[std::int64_t{rank} * length + index]; };
    const auto rows = [&](int from, int to) { return field(from, with_.everyone ? kTokens : kFields + to); };
    std::int64_t pairs = 0;
    for (int peer = 0; peer < group.size(); ++peer) {
      sent_[peer] = rows(group.rank(), peer);
      received_[peer] = rows(peer, group.rank());
      pairs += field(peer, kPairs);
    }
    check_rows(std::max(sum_of(sent_), sum_of(received_)), with_.format.top_k);
    expect_pairs(pairs);
  }

  // Estimates how many pairs this rank computes. The ranks of an expert group divide the pairs, and each rank of a
  // tensor group computes a slice of all.
  void expect_pairs(std::int64_t of_all_ranks) {
    const bool shared = with_.problem.group == with_.problem.options.expert_group;
    call_.batch.expected_pairs = std::min(kMaxPairs, ceil_div(of_all_ranks, shared ? with_.group.size() : 1));
  }

  const RowExchange& with_;
  DispatchCall call_;
  const KernelLaunch launch_;
  Binning binning_;
  std::vector<std::int64_t> sent_;  // rows, by rank
  std::vector<std::int64_t> received_;
  RowExchange::Buffers buffers_{};
  Communicator::Ticket ticket_ = 0;
};

std::unique_ptr<Trip> RowExchange::dispatch(const DispatchCall& call) const {
  return std::make_unique<RowTrip>(*this, call);
}

// A slab has room for every row, so only a routing that names an expert twice can overflow it.
class Slabs final : public Dispatcher {
 public:
  Slabs(DispatchProblem its_problem, bool its_skips_empty)
      : problem(std::move(its_problem)),
        format(Payload::kPlain, problem.dtype, problem.hidden, 0),
        skips_empty(its_skips_empty) {}

  std::byte* take_memory(const Allocate& allocate, std::int64_t tokens, Binning& binning) const {
    check_rows(tokens * problem.local_experts, problem.config.top_k);
    binning.positions = take<std::int32_t>(allocate, tokens * problem.config.top_k);
    binning.counts = take<std::int32_t>(allocate, problem.local_experts);
    return take<std::byte>(allocate, tokens * problem.local_experts * format.bytes);
  }

  std::unique_ptr<Trip> dispatch(const DispatchCall& call) const override;

  DispatchNeeds needs(std::int64_t tokens) const override {
    DispatchNeeds needs{.rows = tokens * problem.local_experts, .slabs = true};
    Binning binning;
    take_memory(counter_of(needs.workspace_bytes), tokens, binning);
    return needs;
  }

  std::int64_t most_tokens(bool /*captured*/) const override { return kAnyTokens; }

  const DispatchProblem problem;
  const RowFormat format;
  const bool skips_empty;
};

class SlabTrip final : public Trip {
 public:
  SlabTrip(const Slabs& slabs, const DispatchCall& call) : launch_(launch_of(slabs.problem, call.stream)) {
    const DispatchProblem& problem = slabs.problem;
    Binning binning = binning_of(problem, call, problem.expert_map, problem.local_experts);
    binning.capacity = binning.tokens;
    std::byte* rows = slabs.take_memory(call.allocate, binning.tokens, binning);
    Packing packing = packing_of(call, slabs.format, binning, rows);
    packing.weighted = problem.config.weight_on_input;
    run_kernel(binning, launch_);
    run_kernel(packing, launch_);

    const TensorView values = rows_at(problem, rows, std::int64_t{binning.bins} * binning.capacity, slabs.format.bytes);
    batch_ = batch_of(call, slabs.format, rows, values);
    batch_.slab_counts = TensorView::contiguous(binning.counts, DType::kI32, values.device, {binning.bins});
    sum_ = summation_of(call, values, binning);
    if (!packing.weighted) sum_.weights = packing.weights;
    sum_.skips_empty = slabs.skips_empty;
  }

  Batch receive() override { return batch_; }
  void send_back() override {}
  void finish() override { run_kernel(sum_, launch_); }

 private:
  const KernelLaunch launch_;
  Batch batch_;
  Summation sum_;
};

std::unique_ptr<Trip> Slabs::dispatch(const DispatchCall& call) const {
  return std::make_unique<SlabTrip>(*this, call);
}

}  // namespace

DispatcherPtr make_row_exchange(const DispatchProblem& problem, Reach reach) {
  return std::make_unique<RowExchange>(problem, reach);
}

DispatcherPtr make_slabs(const DispatchProblem& problem, bool skips_empty) {
  return std::make_unique<Slabs>(problem, skips_empty);
}

}  // namespace moiety
