#pragma once

#include <array>
#include <exception>
#include <memory>
#include <vector>

#include "layer/parallel_block.hpp"

namespace moiety {

/// One call of a `ParallelBlock`. A rank whose own tokens are bad still serves the others, with no tokens, and throws
/// at the end.
class PendingCall::Impl {
 public:
  Impl(const ParallelBlock& parallel, Stream stream);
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
  template <class Step>
  void in_step(Next then, Step step);
  void route(const LayerBatch& batch, Workspace workspace);
  void take_memory(std::int64_t tokens);
  void assign();
  void start_trips();
  /// A stage without routed experts, on this rank's own tokens.
  void run_own(const Stage& stage, const TensorView& input, const TensorView& output,
               const TensorView& shared_weights = {}, const TensorView& addend = {}) const;
  void run_shared() const;
  void run_delivered(Batch batch);
  void finish_own_tokens() const;

  const ParallelBlock& with_;
  const Block& block_;
  const Stream stream_;
  const bool captured_;
  CallMemory memory_;
  Next next_ = Next::kDispatch;
  std::exception_ptr declined_;
  bool overflowed_ = false;
  ParallelBlock::Scratch scratch_;
  DispatchNeeds planned_;  // what the stages' workspace is enough for
  Batch batch_;            // routed
  std::vector<std::int64_t> token_counts_;
  std::array<std::unique_ptr<Trip>, 2> trips_;
};

}  // namespace moiety
