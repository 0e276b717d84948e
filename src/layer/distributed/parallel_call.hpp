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

/// One call of a `ParallelBlock`. A rank whose own tokens are bad still serves the others, with no tokens, and throws
/// at the end. So does one that has learnt of an earlier call's fault.
///
/// A whole call sends one header. In a call in steps, those of other calls may come between, so each step that
/// transfers anything sends one.
class PendingCall::Impl {
 public:
  Impl(const ParallelBlock& parallel, Stream stream, bool whole);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  void dispatch(const LayerBatch& batch, Workspace workspace);
  void decline(const std::exception_ptr& reason);
  void run_experts();
  void combine();

 private:
  enum class Next { kDispatch, kExperts, kCombine, kNothing };

  /// If `step` throws, the ranks are out of step, so it aborts their communicators.
  template <class Work>
  void in_step(Next then, Work step);
  void route(const LayerBatch& batch, Workspace workspace);
  void take_memory(std::int64_t tokens);
  /// Starts the exchange of the call's first header, unless that has happened.
  void announce(std::int64_t tokens);
  void announce_later_step(Step step);
  /// Ends the exchange of the last header. Where the host waits anyway, it throws if the ranks differ.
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
  bool over_capacity_ = false;  // on some rank
  bool given_routing_ = false;  // the caller's numbers decide the routing weights
  std::exception_ptr declined_;
  std::string earlier_fault_;
  bool overflowed_ = false;
  ParallelBlock::Scratch scratch_;
  DispatchNeeds planned_;  // what the runners' workspace is enough for
  Batch batch_;            // routed
  std::vector<std::int64_t> token_counts_;
  std::array<std::unique_ptr<Trip>, 2> trips_;
};

}  // namespace moiety
