// What the layers of one communicator share.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "core/header.hpp"
#include "moiety/communicator.hpp"

namespace moiety {

class detail::GroupState {
 public:
  /// The first use allocates, so it is not for a CUDA graph's capture.
  static const std::shared_ptr<GroupState>& of(const Communicator& group);
  explicit GroupState(Device device);

  /// The verdict that has left the ranks out of step, if there is one. Neither function waits.
  std::optional<Verdict> halt() const;
  /// The verdict on a call that has returned NaN. It is given once.
  std::optional<Verdict> take_spoiled();

  Notices* notices() const { return notices_.get(); }
  /// A flag on the device, which is set for good by the verdict that `halt` returns.
  std::uint32_t* halted() const { return static_cast<std::uint32_t*>(halted_.view().data); }

  /// Held for a collective step, so that another thread's messages cannot come between a header and what it announces.
  std::recursive_mutex turn;
  bool in_call = false;  // the thread that has the turn is inside a call, where a hook may run
  /// Numbers the layers that have this communicator as their `adapter_group`. Making those is not collective, so the
  /// ranks know them only by this number.
  std::atomic<std::uint64_t> sliced_layers = 0;

 private:
  const std::shared_ptr<Notices> notices_;
  const Tensor halted_;
};

/// For an error's message.
std::string describe(const Verdict& verdict);

}  // namespace moiety
