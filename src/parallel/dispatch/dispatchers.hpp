// The pieces that the built-in dispatchers are put together from.
#pragma once

#include <cstdint>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "core/exchange.hpp"
#include "moiety/dispatcher.hpp"
#include "parallel/call_memory.hpp"

namespace moiety {

using DispatcherPtr = std::unique_ptr<Dispatcher>;

/// Which entries of `DispatchCall::token_counts` belong to each rank of a group: rank r has `run` of them, from first +
/// r * run.
struct CountsOfRanks {
  int first = 0;
  int run = 1;
};
/// For ranks that pass the same tokens: sums their outputs, as `Reduction` says.
DispatcherPtr make_reduction(const DispatchProblem& problem, CountsOfRanks counts);

enum class Reach { kEveryRank, kOwners };
/// Sends each token once to each rank within its reach, and sums what comes back. With a capacity, messages have fixed
/// sizes; without one the ranks first exchange counts, and wait for them.
DispatcherPtr make_row_exchange(const DispatchProblem& problem, Reach reach);
/// Sends nothing: it sorts rows into masked slabs, and applies the routing weights. With `skips_empty` the output of
/// a row that has no expert here is not written.
DispatcherPtr make_slabs(const DispatchProblem& problem, bool skips_empty);

/// Which of two nested dispatchers' transfers may be under way between the steps of a trip.
enum class Overlapped { kOuter, kInner };
/// What `outer` delivers is what `inner` dispatches.
DispatcherPtr nest(DispatcherPtr outer, DispatcherPtr inner, Overlapped overlapped);
/// `fixed` if the tokens of every rank fit it, and otherwise `dynamic`.
DispatcherPtr make_choice(DispatcherPtr fixed, DispatcherPtr dynamic);
DispatcherPtr make_fused(std::function<void(const DispatchCall&)> run);

inline Device device_of(const DispatchProblem& problem) { return problem.expert_map.device; }
inline KernelLaunch launch_of(const DispatchProblem& problem, Stream stream) {
  return {device_of(problem), stream, problem.threads};
}

/// [rows, hidden] of the layer's dtype, `row_bytes` apart.
inline TensorView rows_at(const DispatchProblem& problem, void* data, std::int64_t rows, std::int64_t row_bytes) {
  TensorView view = TensorView::contiguous(data, problem.dtype, device_of(problem), {rows, problem.hidden});
  view.strides[0] = row_bytes / size_of(problem.dtype);
  return view;
}

inline std::int64_t sum_of(std::span<const std::int64_t> counts) {
  return std::accumulate(counts.begin(), counts.end(), std::int64_t{0});
}

/// A message of so many rows for each rank. They lie end to end, or with `same` all start at `data`.
inline std::vector<Message> messages_of(void* data, std::span<const std::int64_t> rows, std::int64_t row_bytes,
                                        bool same = false) {
  std::vector<Message> messages;
  auto* next = static_cast<std::byte*>(data);
  for (int peer = 0; peer < std::ssize(rows); ++peer) {
    messages.push_back({peer, next, static_cast<std::size_t>(rows[peer] * row_bytes)});
    if (!same) next += messages.back().bytes;
  }
  return messages;
}

}  // namespace moiety
