#include "core/group_state.hpp"

#include <array>

#include "core/agreement.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

std::optional<Verdict> read(Notice& notice) {
  if (std::atomic_ref(notice.posted).load(std::memory_order_acquire) == 0) return std::nullopt;
  return notice.verdict;
}

const char* words_for_step(std::uint64_t step) {
  constexpr std::array kWords{"making a layer",        "comparing a checkpoint", "changing an adapter",
                              "calling a layer whole", "at a call's dispatch",   "at a call's run_experts",
                              "at a call's combine"};
  return step < kWords.size() ? kWords[step] : "at an unknown step";
}

std::string describe_difference(const Verdict& verdict) {
  const auto [first, other] = verdict.ranks;
  const auto [its_value, other_value] = verdict.values;
  const auto have = [&](const char* what) {
    return text("ranks {} and {} {}", verdict.ranks[0], verdict.ranks[1], what);
  };
  switch (verdict.topic) {
    case Topic::kStep:
      return text("rank {} is {}, and rank {} is {}; all must take the same steps in the same order", first,
                  words_for_step(its_value), other, words_for_step(other_value));
    case Topic::kLayout:
    case Topic::kLayer:
      return text("rank {} is calling another layer than rank {}; all must call theirs in the same order", other,
                  first);
    case Topic::kOpenCall:
      return have("take the steps of their open calls in different orders");
    case Topic::kTokens:
      return text("rank {} passes {} tokens, and rank {} passes {}", first, its_value, other, other_value);
    case Topic::kTokenCounts:
      return have("pass different token_counts");
    case Topic::kHasAdapterIds:
      return text("rank {} passes adapter ids, and rank {} passes none", its_value != 0 ? first : other,
                  its_value != 0 ? other : first);
    case Topic::kOverCapacity:
      return "one replays a CUDA graph while another has more tokens than the capacity";
    case Topic::kWeightUpdates:
      return text(
          "rank {} has had {} weight updates, and rank {} has had {}; each calls update_weights or "
          "weights_changed as often, even if its own part stays as it is",
          first, its_value, other, other_value);
    case Topic::kWeights:
      return have("hold different values of weights that both have whole, or different checkpoints");
    case Topic::kAdapters:
    case Topic::kSliceAdapters:
      return have("hold different adapters, or have written different values to an attached one");
    case Topic::kReplicas:
      return "the copies of a replicated expert have different weights or adapters";
    case Topic::kInput:
      return have("pass different tokens");
    case Topic::kAdapterIds:
      return have("give their tokens different adapters");
    case Topic::kRouting:
      return have("route their tokens differently");
    default:
      return have("give this step different arguments");
  }
}

}  // namespace

const std::shared_ptr<detail::GroupState>& detail::GroupState::of(const Communicator& group) {
  std::call_once(group.state_made_, [&] {
    auto state = std::make_shared<GroupState>(group.device());
    const std::lock_guard lock(group.failure_mutex_);
    group.state_ = std::move(state);
  });
  return group.state_;
}

detail::GroupState::GroupState(Device device)
    : notices_(agreement_kernels(device).make_notices(device)), halted_(DType::kI32, device, {1}) {
  runtime_of(device).fill(halted(), 0, halted_.bytes(), {});
  runtime_of(device).synchronize({});
}

std::optional<Verdict> detail::GroupState::halt() const { return read(notices_->halt); }

std::optional<Verdict> detail::GroupState::take_spoiled() {
  const std::optional<Verdict> verdict = read(notices_->spoiled);
  if (verdict) std::atomic_ref(notices_->spoiled.posted).store(0, std::memory_order_release);
  return verdict;
}

std::string describe(const Verdict& verdict) {
  if (verdict.topic == Topic::kLostHeader) return "a transfer between the ranks has failed";
  if (verdict.topic == Topic::kFailure)
    return text("rank {} failed before a step that the others took", verdict.ranks[1]);
  return "the ranks differ: " + describe_difference(verdict);
}

}  // namespace moiety
