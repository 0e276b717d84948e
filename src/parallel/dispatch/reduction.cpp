#include <algorithm>

#include "parallel/dispatch/dispatchers.hpp"

namespace moiety {
namespace {

// A reduce-scatter receives this rank's rows from every rank, so it needs room for ranks * own rows. This bounds that
// room. If one rank's share is so large that it would pass the bound, an all-reduce runs instead: it moves about as
// much through that rank, and works in place.
std::int64_t most_scattered_rows(std::int64_t tokens, int ranks) { return 2 * tokens + ranks; }

class ReductionTrip final : public Trip {
 public:
  ReductionTrip(const DispatchProblem& problem, const DispatchCall& call, CountsOfRanks which)
      : problem_(problem),
        group_(*problem.group),
        call_(call),
        row_bytes_(problem.hidden * size_of(problem.dtype)),
        partial_(call.batch.output) {
    const Reduction reduction = problem.options.reduction;
    if (reduction == Reduction::kReduceScatter) {
      for (int rank = 0; rank < group_.size(); ++rank) {
        counts_.push_back(sum_of(call.token_counts.subspan(which.first + rank * which.run, which.run)));
      }
      partial_.shape[0] = sum_of(counts_);
      scatters_ = std::ranges::max(counts_) * group_.size() <= most_scattered_rows(partial_.shape[0], group_.size());
    }
    const bool in_place =
        reduction == Reduction::kAllReduce && partial_.dtype == problem.dtype && partial_.is_contiguous();
    if (reduction == Reduction::kNone || in_place) return;
    partial_ = TensorView::contiguous(call.allocate(partial_.elements() * size_of(problem.dtype)), problem.dtype,
                                      partial_.device, std::span(partial_.shape).first(partial_.ndim));
    if (scatters_) received_ = call.allocate(group_.size() * own_rows() * row_bytes_);
  }

  Batch receive() override {
    Batch batch = call_.batch;
    batch.output = partial_;
    return batch;
  }

  void send_back() override {
    if (problem_.options.reduction == Reduction::kNone) return;
    ticket_ = scatters_ ? group_.start_exchange(
                              messages_of(partial_.data, counts_, row_bytes_),
                              messages_of(received_, std::vector(counts_.size(), own_rows()), row_bytes_), call_.stream)
                        : group_.start_all_reduce(partial_, call_.stream);
  }

  void finish() override {
    if (problem_.options.reduction == Reduction::kNone) return;
    group_.wait(ticket_, call_.stream);
    const TensorView& output = call_.batch.output;
    if (scatters_) {
      const auto rows = static_cast<int>(own_rows());
      run_kernel(Summation{.rows = Strided(rows_at(problem_, received_, group_.size() * own_rows(), row_bytes_)),
                           .terms = group_.size(),
                           .term_stride = rows,
                           .output = Strided(output),
                           .tokens = rows,
                           .hidden = static_cast<int>(problem_.hidden)},
                 launch_of(problem_, call_.stream));
    } else if (!counts_.empty()) {
      copy(output, partial_.slice(0, sum_of(std::span(counts_).first(group_.rank())), own_rows()), call_.stream);
    } else if (output != partial_) {
      copy(output, partial_, call_.stream);
    }
  }

 private:
  std::int64_t own_rows() const { return counts_[group_.rank()]; }

  const DispatchProblem& problem_;
  Communicator& group_;
  const DispatchCall call_;
  const std::int64_t row_bytes_;
  TensorView partial_;
  std::vector<std::int64_t> counts_;  // for a reduce-scatter
  bool scatters_ = false;
  void* received_ = nullptr;
  Communicator::Ticket ticket_ = 0;
};

class ReductionDispatcher final : public Dispatcher {
 public:
  ReductionDispatcher(DispatchProblem problem, CountsOfRanks counts) : problem_(std::move(problem)), counts_(counts) {}

  std::unique_ptr<Trip> dispatch(const DispatchCall& call) const override {
    return std::make_unique<ReductionTrip>(problem_, call, counts_);
  }

  DispatchNeeds needs(std::int64_t tokens) const override {
    DispatchNeeds needs{.rows = tokens};
    const Allocate count = counter_of(needs.workspace_bytes);
    const std::int64_t row_bytes = problem_.hidden * size_of(problem_.dtype);
    const Reduction reduction = problem_.options.reduction;
    if (reduction != Reduction::kNone)
      count(tokens * row_bytes * (problem_.config.no_combine ? problem_.config.top_k : 1));
    if (reduction == Reduction::kReduceScatter) count(most_scattered_rows(tokens, problem_.group->size()) * row_bytes);
    return needs;
  }

  std::int64_t most_tokens(bool /*captured*/) const override { return kAnyTokens; }

 private:
  DispatchProblem problem_;
  CountsOfRanks counts_;
};

}  // namespace

DispatcherPtr make_reduction(const DispatchProblem& problem, CountsOfRanks counts) {
  return std::make_unique<ReductionDispatcher>(problem, counts);
}

}  // namespace moiety
