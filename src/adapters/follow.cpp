#include "adapters/follow.hpp"

#include <algorithm>
#include <bitset>
#include <cstdlib>
#include <limits>
#include <vector>

#include "core/numeric.hpp"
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

// One expert's values in a band of rows or of columns.
struct Band {
  std::int64_t row, row_end, column, column_end;
};

template <DType From, DType To>
void gather(const FollowedFactor& factor, int expert, const Band& band) {
  const auto [expert_stride, row_stride, column_stride] = factor.source_strides;
  const std::int64_t pitch = round_up(factor.columns, 8);
  for (std::int64_t row = band.row; row < band.row_end; ++row) {
    const std::int64_t from = expert * expert_stride + row * row_stride;
    const std::int64_t to = (std::int64_t{expert} * factor.rows + row) * pitch;
    for (std::int64_t column = band.column; column < band.column_end; ++column) {
      if constexpr (From == To && To != DType::kF32) {
        static_cast<std::uint16_t*>(factor.copy)[to + column] =
            static_cast<const std::uint16_t*>(factor.source)[from + column * column_stride];
      } else {
        store_float(factor.copy, To, to + column, load_float(factor.source, From, from + column * column_stride));
      }
    }
  }
}

template <DType From>
auto gather_to(DType to) {
  return to == DType::kF32   ? gather<From, DType::kF32>
         : to == DType::kF16 ? gather<From, DType::kF16>
                             : gather<From, DType::kBF16>;
}

// PEFT interleaves the experts in B, so copying one expert at a time would read each cache line once for every expert.
// This copies all experts of a narrow band, which stays in the first-level cache meanwhile.
void copy_interleaved(const FollowedFactor& factor, DType dtype, const ExpertSet& used, int threads) {
  const auto copy = factor.source_dtype == DType::kF32   ? gather_to<DType::kF32>(dtype)
                    : factor.source_dtype == DType::kF16 ? gather_to<DType::kF16>(dtype)
                                                         : gather_to<DType::kBF16>(dtype);
  std::vector<int> experts;
  for (int expert = 0; expert < factor.experts; ++expert) {
    if (used[expert]) experts.push_back(expert);
  }
  const bool by_rows = std::abs(factor.source_strides[1]) >= std::abs(factor.source_strides[2]);
  const std::int64_t length = by_rows ? factor.rows : factor.columns;
  const std::int64_t width = by_rows ? 4 : 8;
  constexpr std::int64_t kTaskWidth = 64;
  cpu::parallel_for(threads, ceil_div(length, kTaskWidth), [&](std::int64_t task) {
    for (std::int64_t begin = task * kTaskWidth; begin < std::min(length, (task + 1) * kTaskWidth); begin += width) {
      const std::int64_t end = std::min(length, begin + width);
      const Band band = by_rows ? Band{begin, end, 0, factor.columns} : Band{0, factor.rows, begin, end};
      for (const int expert : experts) copy(factor, expert, band);
    }
  });
}

void add_used(const FollowedFactor& factor, DType dtype, const ExpertSet& used, std::vector<Transfer>& transfers) {
  const Transfer all = transfer_of(factor, dtype);
  for (int expert = 0; expert < factor.experts; ++expert) {
    if (factor.experts == 1 || used[expert]) {
      transfers.push_back({all.to.slice(0, expert, 1), all.from.slice(0, expert, 1)});
    }
  }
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
  std::vector<Transfer> matrices;  // of all adapters, since one adapter may have too few to share out
  for (const int id : std::span(refresh.ids).first(refresh.count)) {
    const FollowedFactors* followed = refresh.find(id);
    if (followed == nullptr) continue;
    const ExpertSet used = used_experts(refresh, id);
    for (const FollowedFactor& factor : std::span(followed->factors).first(followed->count)) {
      if (factor.experts > 1 && factor.source_strides[0] == 1) {
        copy_interleaved(factor, refresh.dtype, used, threads);
      } else {
        add_used(factor, refresh.dtype, used, matrices);
      }
    }
  }
  cpu::parallel_for(threads, std::ssize(matrices), [&](std::int64_t index) {
    host_runtime().copy({&matrices[index], 1}, {});
  });
}

}  // namespace moiety
