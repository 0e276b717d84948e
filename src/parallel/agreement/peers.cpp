#include "parallel/agreement/peers.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/group_state.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"
#include "parallel/agreement/handshake.hpp"

namespace moiety {
namespace {

using Statement = std::array<char, 2048>;

int rank_in(const std::shared_ptr<Communicator>& group) { return group == nullptr ? 0 : group->rank(); }
int size_of(const std::shared_ptr<Communicator>& group) { return group == nullptr ? 1 : group->size(); }

std::vector<std::shared_ptr<Communicator>> groups_of(const ParallelOptions& options) {
  std::vector groups{options.tensor_group, options.expert_group};
  std::erase(groups, nullptr);
  if (groups.back()->device() != groups.front()->device()) {
    fail(ErrorCode::kInvalidArgument, "expert_group: it is on {} and tensor_group on {}",
         groups.back()->device().name(), groups.front()->device().name());
  }
  if (groups.front() == groups.back() || groups.back()->size() == 1) return {groups.front()};
  return groups.front()->size() == 1 ? std::vector{groups.back()} : groups;
}

std::string_view take_line(std::string_view& lines) {
  const std::string_view line = lines.substr(0, lines.find('\n'));
  lines.remove_prefix(std::min(line.size() + 1, lines.size()));
  return line;
}

std::string difference(const Verdict& verdict, std::string_view first, std::string_view other) {
  std::string_view first_line;
  std::string_view other_line;
  while (first_line == other_line && !(first.empty() && other.empty())) {
    first_line = take_line(first);
    other_line = take_line(other);
  }
  return text("the ranks differ: rank {} has '{}', and rank {} has '{}'", verdict.ranks[0], first_line,
              verdict.ranks[1], other_line);
}

template <class Record>
std::vector<Record> gather_over(Communicator& group, std::span<const Record> own, CallMemory& memory, Stream stream) {
  const std::size_t bytes = own.size_bytes();
  void* sent = memory.take(bytes);
  void* received = memory.take(bytes * group.size());
  write_bytes(group, sent, own.data(), bytes, stream);
  group.wait(start_gather(group, received, sent, bytes, stream), stream);
  std::vector<Record> all(own.size() * group.size());
  read_bytes(group, all.data(), received, bytes * group.size(), stream);
  return all;
}

// A rank that fails between a header and the exchange that it announces would leave the others out of step.
template <class Exchange>
auto or_abort(const Peers& peers, Exchange exchange) {
  try {
    return exchange();
  } catch (const std::exception& error) {
    peers.abort(error.what());
    throw;
  }
}

}  // namespace

Peers::Peers(const ParallelOptions& options)
    : expert_rank(rank_in(options.expert_group)),
      expert_ranks(size_of(options.expert_group)),
      tensor_rank(rank_in(options.tensor_group)),
      tensor_ranks(size_of(options.tensor_group)),
      groups(groups_of(options)),
      tensor_group_(options.tensor_group.get()),
      pool_(BufferPool::of(*groups.back())) {}

bool Peers::synchronous() const { return std::ranges::any_of(groups, &Communicator::synchronous); }

Peers::Turn::Turn(const Peers& peers, bool for_call) : peers_(peers) {
  for (std::size_t index = 0; index < peers.groups.size(); ++index) {
    locks_[index] = std::unique_lock(detail::GroupState::of(*peers.groups[index])->turn, std::defer_lock);
  }
  peers.groups.size() == 1 ? locks_[0].lock() : std::lock(locks_[0], locks_[1]);
  if (std::ranges::any_of(peers.groups, [](const auto& group) { return detail::GroupState::of(*group)->in_call; })) {
    fail(ErrorCode::kInvalidArgument,
         "a hook or a dispatcher cannot run or change a layer of the group that is calling it");
  }
  for (const std::shared_ptr<Communicator>& group : peers.groups) detail::GroupState::of(*group)->in_call = for_call;
}

Peers::Turn::~Turn() {
  for (const std::shared_ptr<Communicator>& group : peers_.groups) detail::GroupState::of(*group)->in_call = false;
}

void Peers::confer(Header header, const Claim& claim, const std::string& failure, Stream stream) const {
  if (runtime_of(device()).is_capturing(stream)) {
    fail(ErrorCode::kInvalidArgument, "stream: the ranks cannot confer during a CUDA graph's capture");
  }
  header[Topic::kLayer] = layer;
  header[Topic::kClaim] = fingerprint_of(claim.everywhere);
  header[Topic::kSliceClaim] = fingerprint_of(claim.in_tensor_group);
  header[Topic::kReplicas] = claim.replicas;
  header.flags = Header::kStops;

  const Turn turn(*this);
  CallMemory memory(*pool_, stream);
  Handshake handshake(*this, memory.allocator(), stream);
  const Verdict verdict = or_abort(*this, [&] {
    handshake.start({.header = header, .state = claim.state});
    return handshake.read().verdict;
  });
  if (!verdict.differs()) return;
  const bool failed = verdict.topic == Topic::kFailure;
  raise(verdict, failed ? failure : claim.everywhere + claim.in_tensor_group, stream);
}

void Peers::agree(Step step, const Claim& claim, Stream stream) const {
  Header header;
  header[Topic::kStep] = static_cast<std::uint64_t>(step);
  confer(header, claim, {}, stream);
}

void Peers::report(const std::string& failure, Stream stream) const noexcept {
  try {
    confer({.verdict = {Topic::kFailure, {rank(), rank()}}}, {}, failure, stream);
  } catch (const std::exception&) {
    // The failure that is being reported is the one to throw.
  }
}

// A verdict holds only hashes. For a failure or a claim, the two ranks that it names send their text to all, so that
// every rank throws the same readable message.
void Peers::raise(const Verdict& verdict, const std::string& statement, Stream stream) const {
  const Topic topic = verdict.topic;
  if (topic != Topic::kFailure && topic != Topic::kClaim && topic != Topic::kSliceClaim) {
    throw SharedError(ErrorCode::kInvalidArgument, describe(verdict));
  }
  std::array<Statement, 2> said{};
  for (int side = 0; side < 2; ++side) {
    if (verdict.ranks[side] == rank()) statement.copy(said[side].data(), said[side].size() - 1);
  }
  or_abort(*this, [&] {
    CallMemory memory(*pool_, stream);
    for (const std::shared_ptr<Communicator>& group : groups) {
      const std::vector all = gather_over<Statement>(*group, said, memory, stream);
      for (auto index = std::ssize(all) - 1; index >= 0; --index) {
        if (all[index][0] != '\0') said[index % 2] = all[index];
      }
    }
  });
  if (topic == Topic::kFailure) {
    throw SharedError(ErrorCode::kCommunication, text("rank {} failed: {}", verdict.ranks[0], said[0].data()));
  }
  throw SharedError(ErrorCode::kInvalidArgument, difference(verdict, said[0].data(), said[1].data()));
}

void Peers::gather_bytes(void* all, const void* own, std::size_t bytes) const {
  or_abort(*this, [&] {
    CallMemory memory(*pool_, {});
    std::vector<char> known(static_cast<const char*>(own), static_cast<const char*>(own) + bytes);
    for (auto group = groups.rbegin(); group != groups.rend(); ++group) {
      known = gather_over<char>(**group, known, memory, {});
    }
    std::memcpy(all, known.data(), known.size());
  });
}

std::string Peers::take_spoiled() const {
  for (const std::shared_ptr<Communicator>& group : groups) {
    const std::optional verdict = detail::GroupState::of(*group)->take_spoiled();
    if (verdict) return "an earlier call returned NaN, because " + describe(*verdict);
  }
  return {};
}

void Peers::abort(const std::string& reason) const noexcept {
  for (const std::shared_ptr<Communicator>& group : groups) group->abort(reason);
}

void Peers::check() const {
  or_abort(*this, [&] {
    for (const std::shared_ptr<Communicator>& group : groups) group->check();
  });
}

Communicator::Ticket start_gather(Communicator& group, void* all, void* own, std::size_t bytes, Stream stream) {
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < group.size(); ++peer) {
    sends.push_back({peer, own, bytes});
    receives.push_back({peer, static_cast<std::byte*>(all) + peer * bytes, bytes});
  }
  return group.start_exchange(sends, receives, stream);
}

void write_bytes(const Communicator& group, void* to, const void* from, std::size_t bytes, Stream stream) {
  const Patch patch{to, from, bytes};
  runtime_of(group.device()).patch({&patch, 1}, stream);
}

void read_bytes(const Communicator& group, void* to, const void* from, std::size_t bytes, Stream stream) {
  const auto words = static_cast<std::int64_t>(bytes / 4);
  copy(TensorView::contiguous(to, DType::kI32, {}, {words}),
       TensorView::contiguous(from, DType::kI32, group.device(), {words}), stream);
  group.check();
}

}  // namespace moiety
