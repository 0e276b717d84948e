#pragma once

#include <cstdint>

#include "backends/cpu/rows.hpp"
#include "core/builtin.hpp"

namespace moiety::cpu {

/// One adapter's update to one expert's matrix, cut to the ranks that the batch reads.
class LowRank {
 public:
  /// `table` may be null and `slot` negative: the rank is then 0.
  LowRank(const Factors* table, DType dtype, const SlotLookup& slots, int slot, int expert)
      : factors_(table == nullptr || slot < 0 ? nullptr : table + slot),
        size_(size_of(dtype)),
        expert_(expert),
        rank_(factors_ == nullptr ? 0 : slots.rank_of(slot, factors_->rank)) {}

  int rank() const { return rank_; }
  float scale() const { return factors_->scale; }
  /// Columns `first` up to `first + depth` of A.
  Matrix a(std::int64_t first, std::int64_t depth) const {
    return {at(factors_->a, expert_ * factors_->a_expert_stride + first), factors_->a_row_stride * size_, rank_, depth};
  }
  Matrix b(std::int64_t outputs) const {
    return {at(factors_->b, expert_ * factors_->b_expert_stride), factors_->b_row_stride * size_, outputs, rank_};
  }

 private:
  const std::byte* at(const void* data, std::int64_t index) const {
    return static_cast<const std::byte*>(data) + index * size_;
  }

  const Factors* factors_;
  std::int64_t size_;
  int expert_;
  int rank_;
};

/// values += weight * scale * B A input, for one token. It needs no workspace.
void add_low_rank(const Multiplier& multiplier, const LowRank& update, const Row& input, float weight,
                  const Row& values);

void add_lora(const Kernels& kernels, const LoraUpdate& update);

}  // namespace moiety::cpu
