#include "adapters/follow.hpp"

#include <algorithm>
#include <bitset>
#include <cstdlib>
#include <limits>

#include "core/text.hpp"
#include "core/threads.hpp"

namespace moiety {
namespace {

using ExpertSet = std::bitset<kMaxExperts>;

ExpertSet used_experts(const Refresh& refresh, int id) {
  ExpertSet used;
  if (!refresh.expert_ids) return used.set();
  for (int pair = 0; pair < refresh.expert_ids.rows * refresh.top_k; ++pair) {
    if (const int expert = refresh.expert_of(pair, id); expert != kNone) used.set(expert);
  }
  return used;
}

Transfer transfer_of(const FollowedFactor& factor, DType dtype) {
  const std::int64_t row = round_up(factor.columns, 8);
  const TensorView padded = TensorView::contiguous(factor.copy, dtype, {}, {factor.experts, factor.rows, row});
  TensorView source =
      TensorView::contiguous(factor.source, factor.source_dtype, {}, {factor.experts, factor.rows, factor.columns});
  std::ranges::copy(factor.source_strides, source.strides.begin());
  return {padded.slice(2, 0, factor.columns), source};
}

void copy_runs(const Transfer& transfer, const ExpertSet& used) {
  const auto experts = static_cast<int>(transfer.to.shape[0]);
  for (int begin = 0, end = 0; begin < experts; begin = end + 1) {
    for (end = begin; end < experts && (experts == 1 || used[end]);) ++end;
    const Transfer run{transfer.to.slice(0, begin, end - begin), transfer.from.slice(0, begin, end - begin)};
    host_runtime().copy({&run, 1}, {});
  }
}

// PEFT interleaves the experts in B, so copying one expert at a time would read each cache line once for every expert.
// Each task therefore copies all experts of a band of rows or columns, which is small enough to stay in the cache.
void copy_used(const Transfer& transfer, const ExpertSet& used, int threads) {
  constexpr std::int64_t kBandValues = 1024;  // of one expert
  const int axis = std::abs(transfer.from.strides[1]) >= std::abs(transfer.from.strides[2]) ? 1 : 2;
  const std::int64_t length = transfer.to.shape[axis];
  const std::int64_t band = ceil_div(kBandValues, transfer.to.shape[3 - axis]);
  cpu::parallel_for(threads, ceil_div(length, band), [&](std::int64_t index) {
    const std::int64_t count = std::min(band, length - index * band);
    copy_runs({transfer.to.slice(axis, index * band, count), transfer.from.slice(axis, index * band, count)}, used);
  });
}

}  // namespace

void check_followable(std::span<const Transfer> transfers) {
  for (const auto& [to, from] : transfers) {
    if (from.device != to.device) {
      fail(ErrorCode::kInvalidArgument, "adapter: it is on {} and the layer on {}", from.device.name(),
           to.device.name());
    }
    if (from.elements() > std::numeric_limits<std::int32_t>::max()) {
      fail(ErrorCode::kUnsupported, "adapter: a factor of shape {} is too large to follow", shape_text(from));
    }
  }
}

Tensor upload_followed(std::span<const Transfer> transfers, Device device, Stream stream) {
  FollowedFactors followed{};
  for (const auto& [to, from] : transfers) {
    followed.factors[followed.count++] = {.source = from.data,
                                          .copy = to.data,
                                          .source_strides = {from.strides[0], from.strides[1], from.strides[2]},
                                          .experts = static_cast<int>(from.shape[0]),
                                          .rows = static_cast<int>(from.shape[1]),
                                          .columns = static_cast<int>(from.shape[2]),
                                          .source_dtype = from.dtype};
  }
  const Tensor table(DType::kU8, device, {sizeof(followed)});
  const Patch patch{table.view().data, &followed, sizeof(followed)};
  runtime_of(device).patch({&patch, 1}, stream);
  return table;
}

void refresh_on_host(const Refresh& refresh, int threads) {
  for (const int id : std::span(refresh.ids).first(refresh.count)) {
    const FollowedFactors* followed = refresh.find(id);
    if (followed == nullptr) continue;
    const ExpertSet used = used_experts(refresh, id);
    for (const FollowedFactor& factor : std::span(followed->factors).first(followed->count)) {
      copy_used(transfer_of(factor, refresh.dtype), used, threads);
    }
  }
}

}  // namespace moiety
