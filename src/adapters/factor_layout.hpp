// Where an adapter's factors lie: packed in a slot's buffer, or in the caller's tensors.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "core/adapter_table.hpp"
#include "core/cut.hpp"
#include "core/runtime.hpp"
#include "moiety/config.hpp"

namespace moiety {

inline constexpr int kRoutedTargets = static_cast<int>(Target::kDown) + 1;

struct MatrixShape {
  std::int64_t experts = 0;  // 0 where the layer has no such matrix
  std::int64_t out = 0;
  std::int64_t in = 0;
};

/// A base matrix that adapters may update.
struct AdaptedMatrix {
  Target target;
  MatrixShape shape;
};

/// What a pool asks of its adapters. It knows the base matrices by their shapes alone.
struct AdapterRules {
  std::array<MatrixShape, kTargets> targets;
  DType dtype;
  Device device;
  int max_rank;
  /// This process's slice of fully sharded adapters: of the LoRA rank of gate's and up's A, and of down's outputs.
  Cut sharding;
  /// Of a `Linear`, whose target i is its output i. A layer has none, and its targets go by their own names.
  std::vector<std::string> output_names;

  /// An adapter that updates a target outside `matrices` is refused.
  AdapterRules(std::span<const AdaptedMatrix> matrices, DType dtype, Device device, int max_rank, Cut sharding = {});
  bool shards(int target) const { return sharding.divides() && target < kRoutedTargets; }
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

/// The adapter that `entries` describe within `buffer`, as it lies in a copy of that buffer on the host.
Adapter adapter_in_copy(const SlotEntries& entries, const AdapterRules& rules, const void* buffer, void* copy);

/// The two halves of a fully sharded LoRA update: the shrink, A x, before the all-reduce, and the expand by B after it.
template <class T>
struct Halves {
  T shrink{};  // to [max_rank]
  T expand{};  // from it
};

/// States each half as a whole LoRA update whose other factor is the identity matrix. A back end's `add_lora` can then
/// run either half, and needs no kernel for them.
class HalfMaker {
 public:
  explicit HalfMaker(const AdapterRules& rules);

  Halves<Factors> halves_of(Target target, const Factors& entry) const;
  std::size_t bytes() const { return identity_.bytes(); }

 private:
  Cut sharding_;
  int max_rank_;
  // The identity, below `max_rank_` rows of zeros. A shrink's B starts n rows above the identity, which shifts its
  // result by n: to where this process's slice of the LoRA rank begins.
  Tensor identity_;
};

/// As `check_finite`, for values that will be rounded to `dtype`.
void check_finite_as(DType dtype, const Adapter& adapter, std::span<const std::string> output_names, Stream stream);

}  // namespace moiety
