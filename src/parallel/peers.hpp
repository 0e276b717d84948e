// The ranks of a layer, and how they make sure that they agree.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <string>
#include <string_view>
#include <vector>

#include "moiety/error.hpp"
#include "parallel/call_memory.hpp"

namespace moiety {

/// An error that every rank throws at the same point, which leaves them in step.
struct SharedError : Error {
  using Error::Error;
};

/// Lines of "name: value" that must be the same on all ranks, or on those of one group.
struct Claim {
  std::string everywhere;
  std::string in_tensor_group;
  std::string in_expert_group;
};

class Peers {
 public:
  /// There is at least one group.
  explicit Peers(const ParallelOptions& options);

  int rank() const { return expert_rank * tensor_ranks + tensor_rank; }
  int size() const { return expert_ranks * tensor_ranks; }
  Device device() const { return groups.front()->device(); }
  BufferPool& pool() const { return *pool_; }

  /// Throws a SharedError if the claims differ, or if another rank reports a failure. Waits for `stream`.
  void agree(const Claim& claim, Stream stream) const;
  /// In place of `agree`.
  void report(const std::string& failure, Stream stream) const noexcept;
  /// Runs `step`, which ends with `agree`, and reports its failure if it does not get that far.
  template <class Step>
  auto together(Stream stream, Step step) const {
    try {
      return step();
    } catch (const SharedError&) {
      throw;
    } catch (const std::exception& error) {
      report(error.what(), stream);
      throw;
    }
  }

  void abort(const std::string& reason) const noexcept;
  void check() const;

  const int expert_rank;
  const int expert_ranks;
  const int tensor_rank;
  const int tensor_ranks;
  const std::vector<std::shared_ptr<Communicator>> groups;  // the tensor group first
  mutable std::atomic<int> open_calls = 0;                  // between their dispatch and their combine

 private:
  std::string find_objection(const Claim& claim, std::string objection, Stream stream) const;

  const Communicator* tensor_group_;
  std::shared_ptr<BufferPool> pool_;
};

/// Gives every rank's `bytes` at `own`, on the device, to all. Returns where they lie, in the order of the ranks.
void* gather_bytes(Communicator& group, void* own, std::size_t bytes, const Allocate& allocate, Stream stream);
/// `bytes` is a multiple of 4. It does not wait.
void write_bytes(const Communicator& group, void* to, const void* from, std::size_t bytes, Stream stream);
/// Waits for `stream`, and throws if a transfer failed meanwhile.
void read_bytes(const Communicator& group, void* to, const void* from, std::size_t bytes, Stream stream);

/// Every rank's record. With `reads` false it only sends, which a CUDA graph can capture, and returns nothing.
template <class Record>
std::vector<Record> gather_records(Communicator& group, const Record& own, const Allocate& allocate, Stream stream,
                                   bool reads = true) {
  void* sent = allocate(sizeof(Record));
  write_bytes(group, sent, &own, sizeof(Record), stream);
  const void* all = gather_bytes(group, sent, sizeof(Record), allocate, stream);
  std::vector<Record> records(reads ? group.size() : 0);
  if (reads) read_bytes(group, records.data(), all, records.size() * sizeof(Record), stream);
  return records;
}

std::uint64_t hash_of(std::string_view bytes);

}  // namespace moiety
