#pragma once

#include <array>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "layer/distributed/parallel_block.hpp"
#include "parallel/agreement/handshake.hpp"

namespace moiety {

/// One call of a `ParallelBlock`, in three steps: dispatch, experts and combine.
///
/// The other ranks need this rank's experts whatever is wrong with its own tokens. So a rank whose batch is bad
/// declines it: it makes the call with no tokens, and throws at the end. One that has learnt of an earlier call's fault
/// also throws only at the end.
///
/// A header lets the ranks check that they are at the same step before they transfer anything (core/header.hpp). A
/// whole call sends one. Between the steps of a call that is run step by step, steps of other calls may come, so each
/// step that transfers anything sends its own.
class PendingCall::Impl {
 public:
  Impl(const ParallelBlock& parallel, Stream stream, bool whole);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  void dispatch(const LayerBatch& batch, Workspace workspace);
  /// Takes the place of `dispatch` for a batch that is bad. Where every rank has the same tokens, it tells them and
  /// throws at once.
  void decline(const std::exception_ptr& reason);
  void run_experts();
  void combine();

 private:
  enum class Next { kDispatch, kExperts, kCombine, kNothing };

  /// Runs one step, after which `then` is due. If it throws on this rank alone, the others would wait for messages that
  /// never come, so it aborts the communicators.
  template <class Work>
  void in_step(Next then, Work step);
  void route(const LayerBatch& batch, Workspace workspace);
  void take_memory(std::int64_t tokens);
  /// Starts the exchange of the call's first header, unless that has happened.
  void announce(std::int64_t tokens);
  void announce_later_step(Step step);
  /// Queues the comparison of the last header, so that later transfers follow it. If the host has to wait for the
  /// stream anyway, it reads the verdict and throws if the ranks differ.
  void settle();
  void start_trips();
  /// Whether the dispatcher adds the shared expert's output as it combines, which leaves the chain nothing to finish.
  bool dispatcher_adds_shared() const;
  void run_delivered(Batch batch);
  void spoil_output() const;

  const ParallelBlock& with_;
  const MoeBlock& block_;
  const Peers& peers_;
  const Stream stream_;
  const bool whole_;
  const bool captured_;
  std::optional<Peers::Turn> whole_turn_;
  CallMemory memory_;
  Next next_ = Next::kDispatch;
  int number_ = 0;  // among the layer's open calls
  std::optional<Handshake> handshake_;
  bool announced_ = false;
  bool must_read_verdict_ = false;
  bool over_capacity_ = false;  // some rank has more tokens than the capacity
  bool given_routing_ = false;  // the caller gave a routing or its logits
  std::exception_ptr declined_;
  std::string earlier_fault_;
  bool overflowed_ = false;
  ParallelBlock::Scratch scratch_;
  DispatchNeeds planned_;  // what the runners' workspace is enough for
  Batch batch_;            // with its routing
  std::vector<std::int64_t> token_counts_;
  std::array<std::unique_ptr<Trip>, 2> trips_;
};

}  // namespace moiety
