#include "adapters/factor_layout.hpp"

#include <cmath>
#include <limits>
#include <vector>

#include "core/arena.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

constexpr int kRowMultiple = 8;    // elements
constexpr int kGpuAlignment = 16;  // bytes

using OutputNames = std::span<const std::string>;

std::string_view name_of_target(int target, OutputNames names) {
  return target < std::ssize(names) ? std::string_view(names[target]) : name_of(static_cast<Target>(target));
}

// One of an adapter's tensors.
struct FactorId {
  int target = 0;
  bool is_b = false;

  const TensorView& in(const Adapter& adapter) const {
    return is_b ? adapter.targets[target].b : adapter.targets[target].a;
  }
  Name name(OutputNames names) const { return {"adapter", name_of_target(target, names), is_b ? "b" : "a"}; }
};

template <class Visit>
void for_each_factor(const Adapter& adapter, Visit visit) {
  for (int target = 0; target < kTargets; ++target) {
    if (!adapter.targets[target].defined()) continue;
    visit(FactorId{target, false});
    visit(FactorId{target, true});
  }
}

// A factor with a stride of 0 over the experts is shared by all of them, and is stored once.
TensorView without_repeats(TensorView factor) {
  if (factor.shape[0] == 1 || (factor.shape[0] > 1 && factor.strides[0] == 0)) {
    factor.shape[0] = 1;
    factor.strides[0] = 0;
  }
  return factor;
}

// Whether this is up's A, and the very same view as gate's. Two views without an address, which `bytes_for` accepts,
// count as different, since they may be given different addresses later.
bool repeats_gate_a(const Adapter& adapter, FactorId id) {
  const auto target = static_cast<Target>(id.target);
  if (id.is_b || (target != Target::kUp && target != Target::kSharedUp)) return false;
  const TensorView& gate_a = adapter[target == Target::kUp ? Target::kGate : Target::kSharedGate].a;
  return gate_a.data != nullptr && without_repeats(gate_a) == without_repeats(id.in(adapter));
}

void point_at(const TensorView& stored, const Adapter& adapter, FactorId id, SlotEntries& entries) {
  Factors& entry = entries[id.target];
  (id.is_b ? entry.b : entry.a) = stored.data;
  (id.is_b ? entry.b_expert_stride : entry.a_expert_stride) = stored.strides[0];
  (id.is_b ? entry.b_row_stride : entry.a_row_stride) = static_cast<std::int32_t>(stored.strides[1]);
  entry.rank = static_cast<std::int32_t>(adapter.targets[id.target].b.shape[2]);
  entry.scale = adapter.targets[id.target].scale;
}

std::optional<std::string> why_not_in_place(const TensorView& factor, const AdapterRules& rules) {
  if (factor.device != rules.device) {
    return text("it is on {} and the layer on {}", factor.device.name(), rules.device.name());
  }
  if (factor.dtype != rules.dtype)
    return text("it is {} and the {} {}", name_of(factor.dtype), rules.output_names.empty() ? "experts" : "Linear",
                name_of(rules.dtype));
  if (factor.strides[2] != 1) return text("its last axis has a stride of {}, not 1", factor.strides[2]);
  // Kernels compute the offsets of up to sixteen rows in 32 bits.
  constexpr std::int64_t kLongestRowStride = std::numeric_limits<std::int32_t>::max() / 64;
  if (factor.strides[0] < 0 || factor.strides[1] < 0 || factor.strides[1] > kLongestRowStride) {
    return text("its strides {} and {} are negative or too long", factor.strides[0], factor.strides[1]);
  }
  const std::int64_t expert_bytes = factor.strides[0] * size_of(factor.dtype);
  const std::int64_t row_bytes = factor.strides[1] * size_of(factor.dtype);
  if (rules.device.kind == DeviceKind::kCuda &&
      (reinterpret_cast<std::intptr_t>(factor.data) | expert_bytes | row_bytes) % kGpuAlignment != 0) {
    return text("its address {} and its strides of {} and {} bytes are not all multiples of {}", factor.data,
                expert_bytes, row_bytes, kGpuAlignment);
  }
  return std::nullopt;
}

void check_scale(const Adapter& adapter, int target, OutputNames names) {
  if (!std::isfinite(adapter.targets[target].scale)) {
    fail(ErrorCode::kInvalidArgument, "adapter.{}.scale: expected a finite number, got {}",
         name_of_target(target, names), adapter.targets[target].scale);
  }
}

}  // namespace

AdapterRules::AdapterRules(std::span<const AdaptedMatrix> matrices, DType dtype, Device device, int max_rank,
                           Cut sharding)
    : dtype(dtype), device(device), max_rank(max_rank), sharding(sharding) {
  for (const auto& [target, shape] : matrices) targets[static_cast<int>(target)] = shape;
}

void AdapterRules::check(const Adapter& adapter) const {
  if (!output_names.empty() && adapter.origin != nullptr) {
    fail(ErrorCode::kInvalidArgument, "adapter: it was read for a layer's experts, and this is a Linear");
  }
  for_each_factor(adapter, [&](FactorId id) {
    const MatrixShape& matrix = targets[id.target];
    const std::string_view target = name_of_target(id.target, output_names);
    if (matrix.experts == 0 && !output_names.empty()) {
      fail(ErrorCode::kInvalidArgument, "adapter: it updates output {}, and this Linear has only {}", id.target,
           output_names.size());
    }
    if (matrix.experts == 0) fail(ErrorCode::kInvalidArgument, "adapter.{0}: this layer has no {0} matrix", target);
    const TensorView& factor = id.in(adapter);
    const std::int64_t experts = factor.shape[0] == 1 ? 1 : matrix.experts;
    const Lora& lora = adapter.targets[id.target];
    const bool by_output = shards(id.target) && static_cast<Target>(id.target) == Target::kDown;
    const bool by_rank = shards(id.target) && !by_output;
    if (by_rank)
      check_shape(FactorId{id.target, true}.name(output_names), lora.b, Holds::kFloats, {kAnySize, kAnySize, kAnySize});
    const std::int64_t rank = by_rank ? lora.b.shape[2] : lora.a.shape[1];
    const std::int64_t a_rows = by_rank ? sharding.of(rank).count : kAnySize;
    const std::int64_t b_rows = by_output ? sharding.of(matrix.out).count : matrix.out;
    check_shape(id.name(output_names), factor, Holds::kFloats,
                {experts, id.is_b ? b_rows : a_rows, id.is_b ? rank : matrix.in});
    if (rank < 1 || rank > max_rank) {
      fail(ErrorCode::kInvalidArgument, "adapter.{}: its rank is {}; expected 1 to the layer's max_rank of {}", target,
           rank, max_rank);
    }
    check_scale(adapter, id.target, output_names);
  });
}

PackedAdapter::PackedAdapter(const Adapter& adapter, const AdapterRules& rules, void* buffer) {
  Arena arena(buffer);
  TensorView stored_a;
  for_each_factor(adapter, [&](FactorId id) {
    if (repeats_gate_a(adapter, id)) return point_at(stored_a, adapter, id, entries_);
    const TensorView source = without_repeats(id.in(adapter));
    TensorView stored = source;
    stored.dtype = rules.dtype;
    stored.device = rules.device;
    const std::int64_t row = round_up(source.shape[2], kRowMultiple);
    const std::int64_t matrix = source.shape[1] * row;
    stored.strides = {source.shape[0] == 1 ? 0 : matrix, row, 1};
    stored.data = arena.take<std::byte>(source.shape[0] * matrix * size_of(rules.dtype));
    transfers_[transfer_count_++] = {stored, source};
    point_at(stored, adapter, id, entries_);
    if (!id.is_b) stored_a = stored;
  });
  bytes_ = arena.used();
}

SlotEntries entries_in_place(const Adapter& adapter, const AdapterRules& rules) {
  SlotEntries entries;
  for_each_factor(adapter, [&](FactorId id) {
    TensorView factor = without_repeats(id.in(adapter));
    // The stride of an axis with one entry means nothing.
    if (factor.shape[1] == 1) factor.strides[1] = round_up(factor.shape[2], kRowMultiple);
    if (factor.shape[2] == 1) factor.strides[2] = 1;
    check_address(id.name(rules.output_names), factor);
    if (const auto reason = factor.elements() > 0 ? why_not_in_place(factor, rules) : std::nullopt) {
      fail(ErrorCode::kInvalidArgument, "{}: cannot be read in place, as {}; load or replace would copy it",
           id.name(rules.output_names).joined(), *reason);
    }
    point_at(factor, adapter, id, entries);
  });
  return entries;
}

Adapter adapter_in_copy(const SlotEntries& entries, const AdapterRules& rules, const void* buffer, void* copy) {
  const auto view = [&](const void* factor, std::array<std::int64_t, 3> shape, std::int64_t expert_stride, int row) {
    const std::ptrdiff_t offset = static_cast<const std::byte*>(factor) - static_cast<const std::byte*>(buffer);
    TensorView result = TensorView::contiguous(static_cast<std::byte*>(copy) + offset, rules.dtype, {}, shape);
    result.strides = {expert_stride, row, 1};
    return result;
  };
  Adapter adapter;
  for (int target = 0; target < kTargets; ++target) {
    const Factors& entry = entries[target];
    if (entry.rank == 0) continue;
    const auto [experts, out, in] = rules.targets[target];
    adapter.targets[target] = {view(entry.a, {experts, entry.rank, in}, entry.a_expert_stride, entry.a_row_stride),
                               view(entry.b, {experts, out, entry.rank}, entry.b_expert_stride, entry.b_row_stride),
                               entry.scale};
  }
  return adapter;
}

HalfMaker::HalfMaker(const AdapterRules& rules) : sharding_(rules.sharding), max_rank_(rules.max_rank) {
  if (!sharding_.divides()) return;
  const std::int64_t rows = 2 * std::int64_t{max_rank_};
  const std::int64_t row = round_up(max_rank_, kRowMultiple);
  std::vector<float> values(rows * row);
  for (int i = 0; i < max_rank_; ++i) values[(max_rank_ + i) * row + i] = 1;
  identity_ = Tensor(rules.dtype, rules.device, {rows, row});
  copy(identity_, TensorView::contiguous(values.data(), DType::kF32, {}, {rows, row}));
}

Halves<Factors> HalfMaker::halves_of(Target target, const Factors& entry) const {
  const Range ranks = target == Target::kDown ? Range{0, entry.rank} : sharding_.of(entry.rank);
  const TensorView& identity = identity_;
  const auto row_stride = static_cast<std::int32_t>(identity.strides[0]);
  Halves<Factors> halves{entry, entry};
  halves.shrink.b = identity.select(0, max_rank_ - ranks.begin).data;
  halves.shrink.b_expert_stride = 0;
  halves.shrink.b_row_stride = row_stride;
  halves.shrink.rank = static_cast<std::int32_t>(ranks.count);
  halves.shrink.scale = 1;
  halves.expand.a = identity.select(0, max_rank_).data;
  halves.expand.a_expert_stride = 0;
  halves.expand.a_row_stride = row_stride;
  return halves;
}

void check_finite_as(DType dtype, const Adapter& adapter, OutputNames output_names, Stream stream) {
  std::array<TensorView, 2 * kTargets> views;
  std::array<FactorId, 2 * kTargets> ids;
  std::size_t count = 0;
  for_each_factor(adapter, [&](FactorId id) {
    check_shape(id.name(output_names), id.in(adapter), Holds::kFloats, {kAnySize, kAnySize, kAnySize});
    check_address(id.name(output_names), id.in(adapter));
    check_scale(adapter, id.target, output_names);
    if (repeats_gate_a(adapter, id)) return;
    views[count] = without_repeats(id.in(adapter));
    ids[count++] = id;
  });
  // Each search waits for the stream, so consecutive factors on one device, which usually means all, share one.
  for (std::size_t begin = 0, end = 0; begin < count; begin = end) {
    while (end < count && views[end].device == views[begin].device) ++end;
    const auto run = std::span(views).subspan(begin, end - begin);
    if (const auto bad = runtime_of(run[0].device).find_non_finite(run, dtype, stream)) {
      fail(ErrorCode::kInvalidArgument, "{}: it holds a value that is NaN or infinite{}",
           ids[begin + *bad].name(output_names).joined(), dtype == DType::kF32 ? "" : text(" as {}", name_of(dtype)));
    }
  }
}

void check_finite(const Adapter& adapter, Stream stream) { check_finite_as(DType::kF32, adapter, {}, stream); }

}  // namespace moiety
