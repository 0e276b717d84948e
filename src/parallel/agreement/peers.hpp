// The ranks of a layer, and how they make sure that they agree.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "core/agreement.hpp"
#include "moiety/error.hpp"
#include "parallel/call_memory.hpp"

namespace moiety {

/// An error that every rank throws at the same point, which leaves them in step.
struct SharedError : Error {
  using Error::Error;
};

/// What the ranks must agree on before they make a layer or change an adapter. They compare its hashes, and exchange
/// the text only to say what differs.
struct Claim {
  // Lines of "name: value" that are the same on all ranks, or on those of a tensor group.
  std::string everywhere;
  std::string in_tensor_group;
  // Adds up to zero over the ranks if all replicas of each expert are equal; see Holdings::Replica.
  Fingerprint replicas = 0;
  const HeldState* state = nullptr;  // optional
};

/// A rank's place in the layer's one or two groups, and the collective steps that are not calls.
class Peers {
 public:
  /// Keeps the process's other threads off the communicators, so that their messages cannot come between a header and
  /// the transfers that it announces. One thread's turns may nest, but not inside a turn `for_call`: a hook that ran
  /// another collective step there would break the same order.
  class Turn {
   public:
    explicit Turn(const Peers& peers, bool for_call = false);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    const Peers& peers_;
    std::array<std::unique_lock<std::recursive_mutex>, Comparison::kMaxGroups> locks_;
  };

  /// There is at least one group.
  explicit Peers(const ParallelOptions& options);

  int rank() const { return expert_rank * tensor_ranks + tensor_rank; }
  int size() const { return expert_ranks * tensor_ranks; }
  int largest_group() const { return std::max(expert_ranks, tensor_ranks); }
  Device device() const { return groups.front()->device(); }
  BufferPool& pool() const { return *pool_; }
  bool is_tensor_group(int index) const { return index == 0 && groups.front().get() == tensor_group_; }
  /// Whether a transfer makes the host wait for the stream, so that reading a verdict first loses nothing.
  bool synchronous() const;

  /// Throws a SharedError if the ranks differ, or if another reports a failure. Waits for `stream`.
  void agree(Step step, const Claim& claim, Stream stream) const;
  /// Sends a header that says that this rank has failed, in place of whichever step the others are at. They then throw.
  void report(const std::string& failure, Stream stream) const noexcept;
  /// Runs `steps`, in which every exchange must begin with `agree`. If they throw on this rank alone, the others are
  /// waiting in an `agree`, so this reports the failure to them.
  template <class Steps>
  auto together(Stream stream, Steps steps) const {
    const Turn turn(*this);
    try {
      return steps();
    } catch (const SharedError&) {
      throw;
    } catch (const std::exception& error) {
      report(error.what(), stream);
      throw;
    }
  }
  /// All-gathers the records, in the order of tensor rank and then expert rank. Messages of different sizes would hang,
  /// so an `agree` must first have shown that the records' and the groups' sizes are equal on all ranks.
  template <class Record>
  std::vector<Record> gather(std::span<const Record> own) const {
    std::vector<Record> all(own.size() * size());
    gather_bytes(all.data(), own.data(), own.size_bytes());
    return all;
  }

  /// Throws a SharedError for a verdict that every rank has read. `statement` is this rank's failure or claim.
  [[noreturn]] void raise(const Verdict& verdict, const std::string& statement, Stream stream) const;
  /// Says why an earlier call's output is NaN, and forgets it. It is empty if there is no such call, and it does not
  /// wait.
  std::string take_spoiled() const;
  void abort(const std::string& reason) const noexcept;
  /// Throws if a communicator has failed, and then aborts them all.
  void check() const;

  const int expert_rank;
  const int expert_ranks;
  const int tensor_rank;
  const int tensor_ranks;
  /// The tensor group first. A group of one rank is left out beside another.
  const std::vector<std::shared_ptr<Communicator>> groups;
  Fingerprint layout = 0;                   // equal for layers whose calls send messages of the same sizes
  Fingerprint layer = 0;                    // the same on all ranks, and another for every other layer
  mutable std::atomic<int> open_calls = 0;  // between their dispatch and their combine
  // The number of the latest of those. They count from 0 whenever none is open, and the header of each step carries its
  // call's.
  mutable int last_opened = 0;

 private:
  void confer(Header header, const Claim& claim, const std::string& failure, Stream stream) const;
  void gather_bytes(void* all, const void* own, std::size_t bytes) const;

  const Communicator* tensor_group_;
  std::shared_ptr<BufferPool> pool_;
};

/// Starts to give every rank's `bytes` at `own` to all, in the order of the ranks at `all`. Both are on the device.
Communicator::Ticket start_gather(Communicator& group, void* all, void* own, std::size_t bytes, Stream stream);
/// `bytes` is a multiple of 4. It does not wait.
void write_bytes(const Communicator& group, void* to, const void* from, std::size_t bytes, Stream stream);
/// Waits for `stream`, and throws if a transfer failed meanwhile.
void read_bytes(const Communicator& group, void* to, const void* from, std::size_t bytes, Stream stream);

}  // namespace moiety
