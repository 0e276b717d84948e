// The exchange of headers with which every collective step begins; see core/header.hpp.
#pragma once

#include <array>
#include <optional>

#include "core/agreement.hpp"
#include "parallel/agreement/peers.hpp"

namespace moiety {

/// Serves the steps of one call, one after another. Only `read` waits for the stream.
class Handshake {
 public:
  Handshake(const Peers& peers, const Allocate& allocate, Stream stream, int threads = 1);
  /// The workspace that the constructor takes from `allocate`, if the larger group has so many `ranks`.
  static std::size_t bytes(int ranks);
  static std::uint64_t started_by_this_thread();

  /// Writes the header, and starts to send it. `batch` is for ranks that must all have the same one.
  void start(Stamping stamping, std::optional<BatchFingerprinting> batch = {});
  /// Queues the comparison of the headers. Call it before any other transfer of the step, so that a verdict which halts
  /// the ranks precedes that transfer on the stream. A second call for one header does nothing.
  void finish();
  /// Finishes, and returns the verdict with the union of the ranks' flags. Throws if the ranks are out of step for
  /// good.
  Header read();
  /// Fills `output` with NaN if the ranks have differed in any step, and otherwise the rows of `bad_tokens`.
  void spoil(const TensorView& output, const std::int32_t* bad_tokens = nullptr) const;

 private:
  void send(int group);
  void compare(int group);

  const Peers& peers_;
  const KernelLaunch on_;
  const AgreementKernels& kernels_;
  Header* own_;
  Header* all_;  // of the larger group
  std::uint32_t* spoiled_;
  bool is_first_ = true;
  std::optional<Communicator::Ticket> ticket_;
};

}  // namespace moiety
