// How the ranks of a group reach each other.
#pragma once

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>

#include "moiety/tensor.hpp"

namespace moiety {

namespace detail {
class GroupState;
}

/// Bytes on the communicator's device. Those between two ranks are matched in order, and must agree in size.
struct Message {
  int peer = 0;
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Every rank makes the same calls in the same order, one thread at a time. A transfer begins after the work that is
/// already on its stream, and runs beside what follows; leave its memory alone until `wait`. Once one has failed, every
/// call throws. To bring a transport of your own, override the protected functions.
class Communicator {
 public:
  using Ticket = std::int64_t;

  Communicator(int rank, int size, Device device);
  virtual ~Communicator() = default;

  int rank() const { return rank_; }
  int size() const { return size_; }
  Device device() const { return device_; }
  /// Whether a transfer makes the host wait for its stream, as one through the host's memory does. Layers then learn
  /// that the ranks differ before they send anything else, so the transport never gets messages that do not match.
  virtual bool synchronous() const { return device_.kind == DeviceKind::kCpu; }

  /// A message may be empty, or for this rank.
  Ticket start_exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream);
  /// Sums contiguous floats over the ranks, in place.
  Ticket start_all_reduce(const TensorView& values, Stream stream);
  /// Later work on `stream` sees the transfer finished. Call it once for each ticket.
  void wait(Ticket ticket, Stream stream);
  void all_reduce(const TensorView& values, Stream stream) { wait(start_all_reduce(values, stream), stream); }

  /// Ends the transfers that are under way. Later calls throw, with the first reason that was given.
  void abort(const std::string& reason) noexcept;
  /// Throws if a transfer has failed or the ranks are out of step. A GPU may find that long after its call has
  /// returned.
  void check() const;

 protected:
  /// It gets no empty message. These three must throw, or call `abort`, rather than wait for ever.
  virtual Ticket on_exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream) = 0;
  virtual Ticket on_all_reduce(const TensorView& values, Stream stream) = 0;
  virtual void on_wait(Ticket ticket, Stream stream) = 0;
  /// Called at most once. When it returns, no transfer may touch the host's memory again.
  virtual void on_abort() noexcept {}

 private:
  friend class detail::GroupState;

  template <class Step>
  auto guarded(Step step);

  int rank_;
  int size_;
  Device device_;
  mutable std::mutex failure_mutex_;
  std::string failure_;
  mutable std::once_flag state_made_;
  mutable std::shared_ptr<detail::GroupState> state_;  // set under `failure_mutex_`
};

inline constexpr std::chrono::duration<double> kDefaultTimeout = std::chrono::minutes(5);

/// One rank makes it, and gives it to the others by any means.
using NcclId = std::array<std::byte, 128>;
/// NCCL is the libnccl.so.2 that the process has loaded, or else the one that the dynamic linker finds.
NcclId make_nccl_id();
/// Every rank calls it at once. A transfer that takes longer than `timeout`, in a replayed graph too, aborts it.
std::shared_ptr<Communicator> connect_nccl(const NcclId& id, int rank, int size, Device device,
                                           std::chrono::duration<double> timeout = kDefaultTimeout);

}  // namespace moiety
