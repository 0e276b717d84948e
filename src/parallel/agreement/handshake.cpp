#include "parallel/agreement/handshake.hpp"

#include <utility>

#include "core/group_state.hpp"

namespace moiety {
namespace {

thread_local std::uint64_t started = 0;

}  // namespace

Handshake::Handshake(const Peers& peers, const Allocate& allocate, Stream stream, int threads)
    : peers_(peers),
      on_{peers.device(), stream, threads},
      kernels_(agreement_kernels(peers.device())),
      own_(take<Header>(allocate, 1)),
      all_(take<Header>(allocate, peers.largest_group())),
      spoiled_(take<std::uint32_t>(allocate, 1)) {}

std::size_t Handshake::bytes(int ranks) {
  std::size_t total = 0;
  const Allocate count = counter_of(total);
  for (const std::size_t bytes : {sizeof(Header), ranks * sizeof(Header), sizeof(std::uint32_t)}) count(bytes);
  return total;
}

std::uint64_t Handshake::started_by_this_thread() { return started; }

void Handshake::start(Stamping stamping, std::optional<BatchFingerprinting> batch) {
  ++started;
  stamping.header.rank = peers_.rank();
  stamping.to = own_;
  stamping.cleared = std::exchange(is_first_, false) ? spoiled_ : nullptr;
  kernels_.run(stamping, on_);
  if (batch) {
    batch->to = own_;
    kernels_.run(*batch, on_);
  }
  send(0);
  if (peers_.groups.size() == 1) return;
  compare(0);
  send(1);
}

void Handshake::finish() {
  if (ticket_) compare(static_cast<int>(peers_.groups.size()) - 1);
}

Header Handshake::read() {
  finish();
  Header header;
  read_bytes(*peers_.groups.front(), &header, own_, sizeof(header), on_.stream);
  peers_.check();
  return header;
}

void Handshake::send(int group) {
  ticket_ = start_gather(*peers_.groups[group], all_, own_, sizeof(Header), on_.stream);
}

void Handshake::compare(int group) {
  Communicator& over = *peers_.groups[group];
  over.wait(std::exchange(ticket_, std::nullopt).value_or(0), on_.stream);
  Comparison comparison{.own = own_,
                        .all = all_,
                        .ranks = over.size(),
                        .tensor_group = peers_.is_tensor_group(group),
                        .last = group + 1 == std::ssize(peers_.groups),
                        .spoiled = spoiled_};
  for (std::size_t index = 0; index < peers_.groups.size(); ++index) {
    const detail::GroupState& state = *detail::GroupState::of(*peers_.groups[index]);
    comparison.halted[index] = state.halted();
    comparison.notices[index] = state.notices();
  }
  kernels_.run(comparison, on_);
}

void Handshake::spoil(const TensorView& output, const std::int32_t* bad_tokens) const {
  const bool has_terms = output.ndim == 3;
  Spoiling spoiling{.flags = {spoiled_},
                    .bad_tokens = bad_tokens,
                    .output = Strided(has_terms ? output.select(1, 0) : output),
                    .terms = has_terms ? static_cast<int>(output.shape[1]) : 1,
                    .term_stride = output.strides[1],
                    .hidden = static_cast<int>(output.shape[output.ndim - 1])};
  for (std::size_t index = 0; index < peers_.groups.size(); ++index) {
    spoiling.flags[1 + index] = detail::GroupState::of(*peers_.groups[index])->halted();
  }
  kernels_.run(spoiling, on_);
}

}  // namespace moiety
