// Where an adapter's factors lie: packed in a slot's buffer, or in the caller's tensors.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "core/adapter_table.hpp"
#include "core/runtime.hpp"
#include "moiety/config.hpp"

namespace moiety {

struct MatrixShape {
  std::int64_t experts = 0;  // 0 where the layer has no such matrix
  std::int64_t out = 0;
  std::int64_t in = 0;
};

/// What a layer asks of its adapters.
struct AdapterRules {
  std::array<MatrixShape, kTargets> targets;
  DType dtype;
  Device device;
  int max_rank;

  AdapterRules(const LayerWeights& weights, int max_rank);
  /// Reads the shapes, types and scales only.
  void check(const Adapter& adapter) const;
};

using SlotEntries = std::array<Factors, kTargets>;

/// A checked adapter, laid out in one buffer.
class PackedAdapter {
 public:
  /// Without a buffer it only measures.
  PackedAdapter(const Adapter& adapter, const AdapterRules& rules, void* buffer = nullptr);

  std::size_t bytes() const { return bytes_; }
  const SlotEntries& entries() const { return entries_; }
  /// What fills the buffer.
  std::span<const Transfer> transfers() const { return std::span(transfers_).first(transfer_count_); }

 private:
  SlotEntries entries_;
  std::array<Transfer, 2 * kTargets> transfers_;
  std::size_t transfer_count_ = 0;
  std::size_t bytes_ = 0;
};

/// The entries that read a checked adapter where it lies. Throws if kernels cannot.
SlotEntries entries_in_place(const Adapter& adapter, const AdapterRules& rules);

/// As `check_finite`, for values that will be rounded to `dtype`.
void check_finite_as(DType dtype, const Adapter& adapter, Stream stream);

}  // namespace moiety
