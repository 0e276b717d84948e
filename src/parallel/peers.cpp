#include "parallel/peers.hpp"

#include <algorithm>
#include <array>

#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

struct Summary {
  std::uint64_t hash;
  std::uint64_t objects;
};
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
  return groups;
}

std::string_view take_line(std::string_view& lines) {
  const std::string_view line = lines.substr(0, lines.find('\n'));
  lines.remove_prefix(std::min(line.size() + 1, lines.size()));
  return line;
}

std::string difference(std::string_view first, std::string_view other, int other_rank, const char* group) {
  std::string_view first_line;
  std::string_view other_line;
  while (first_line == other_line && !(first.empty() && other.empty())) {
    first_line = take_line(first);
    other_line = take_line(other);
  }
  return text("the ranks differ: rank 0 of {} has '{}', and rank {} has '{}'", group, first_line, other_rank,
              other_line);
}

// Nothing, or the same objection on every rank of the group. The texts travel only if there is one.
std::string compare(Communicator& group, const char* name, const std::string& claim, const std::string& objection,
                    const Allocate& allocate, Stream stream) {
  const std::vector summaries = gather_records(group, Summary{hash_of(claim), !objection.empty()}, allocate, stream);
  const auto objector = std::ranges::find_if(summaries, &Summary::objects);
  const auto odd = std::ranges::find_if(summaries, [&](Summary each) { return each.hash != summaries.front().hash; });
  if (objector == summaries.end() && odd == summaries.end()) return {};

  Statement own{};
  (objection.empty() ? claim : objection).copy(own.data(), own.size() - 1);
  const std::vector statements = gather_records(group, own, allocate, stream);
  if (objector != summaries.end()) return statements[objector - summaries.begin()].data();
  const auto rank = static_cast<int>(odd - summaries.begin());
  return difference(statements.front().data(), statements[rank].data(), rank, name);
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

// Each rank of a tensor group carries its objection into its expert group, so two rounds reach all.
std::string Peers::find_objection(const Claim& claim, std::string objection, Stream stream) const {
  if (runtime_of(device()).is_capturing(stream)) {
    fail(ErrorCode::kInvalidArgument, "stream: the ranks cannot confer during a CUDA graph's capture");
  }
  CallMemory memory(*pool_, stream);
  for (const std::shared_ptr<Communicator>& group : groups) {
    const bool tensor = &group == &groups.front() && tensor_group_ != nullptr;
    objection = compare(*group, tensor ? "tensor_group" : "expert_group",
                        claim.everywhere + (tensor ? claim.in_tensor_group : claim.in_expert_group), objection,
                        memory.allocator(), stream);
  }
  return objection;
}

void Peers::agree(const Claim& claim, Stream stream) const {
  const std::string objection = find_objection(claim, {}, stream);
  if (objection.empty()) return;
  const bool differ = objection.starts_with("the ranks differ");
  throw SharedError(differ ? ErrorCode::kInvalidArgument : ErrorCode::kCommunication, objection);
}

void Peers::report(const std::string& failure, Stream stream) const noexcept {
  try {
    find_objection({}, text("rank {} failed: {}", rank(), failure), stream);
  } catch (const std::exception&) {
    // The failure that is being reported is the one to throw.
  }
}

void Peers::abort(const std::string& reason) const noexcept {
  for (const std::shared_ptr<Communicator>& group : groups) group->abort(reason);
}

void Peers::check() const {
  for (const std::shared_ptr<Communicator>& group : groups) group->check();
}

void* gather_bytes(Communicator& group, void* own, std::size_t bytes, const Allocate& allocate, Stream stream) {
  auto* all = static_cast<std::byte*>(allocate(bytes * group.size()));
  std::vector<Message> sends;
  std::vector<Message> receives;
  for (int peer = 0; peer < group.size(); ++peer) {
    sends.push_back({peer, own, bytes});
    receives.push_back({peer, all + peer * bytes, bytes});
  }
  group.wait(group.start_exchange(sends, receives, stream), stream);
  return all;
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

// FNV-1a, which unlike std::hash is the same in every build.
std::uint64_t hash_of(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return hash;
}

}  // namespace moiety
