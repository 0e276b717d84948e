#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/fork.hpp"
#include "core/numeric.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"
#include "core/transfer.hpp"

namespace moiety {
namespace {

constexpr std::size_t kHugePage = 2 << 20;
constexpr std::int64_t kTile = 64;

enum class F16 : std::uint16_t {};
enum class BF16 : std::uint16_t {};

template <class Visit>
auto with_float_type(DType dtype, Visit visit) {
  return dtype == DType::kF32 ? visit(float{}) : dtype == DType::kF16 ? visit(F16{}) : visit(BF16{});
}

template <class Visit>
auto with_integer_type(DType dtype, Visit visit) {
  return dtype == DType::kI64   ? visit(std::int64_t{})
         : dtype == DType::kI32 ? visit(std::int32_t{})
                                : visit(std::uint8_t{});
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, F16>) {
    return convert<To>(from_f16(static_cast<std::uint16_t>(value)));
  } else if constexpr (std::is_same_v<From, BF16>) {
    return convert<To>(from_bf16(static_cast<std::uint16_t>(value)));
  } else if constexpr (std::is_same_v<To, F16>) {
    return F16{to_f16(value)};
  } else if constexpr (std::is_same_v<To, BF16>) {
    return BF16{to_bf16(value)};
  } else {
    return static_cast<To>(value);
  }
}

// Two axes of a tensor. It goes through bytes, since a file's tensors need not be aligned.
template <class T>
struct Plane {
  std::byte* data;
  std::int64_t row_stride;
  std::int64_t column_stride;

  std::byte* at(std::int64_t row, std::int64_t column) const {
    return data + (row * row_stride + column * column_stride) * std::int64_t{sizeof(T)};
  }
  Plane from(std::int64_t row, std::int64_t column) const { return {at(row, column), row_stride, column_stride}; }
  Plane transposed() const { return {data, column_stride, row_stride}; }

  T get(std::int64_t row, std::int64_t column) const {
    T value;
    std::memcpy(&value, at(row, column), sizeof(T));
    return value;
  }
  void set(std::int64_t row, std::int64_t column, T value) const { std::memcpy(at(row, column), &value, sizeof(T)); }
};

// Calls visit(to, from, rows, columns) for each plane of a transfer: its last axis, and `row_axis` if that is 0 or
// more.
template <class To, class From, class Visit>
void for_each_plane(const Transfer& transfer, int row_axis, Visit visit) {
  const auto& [to, from] = transfer;
  const int last = to.ndim - 1;
  const std::int64_t rows = row_axis < 0 ? 1 : to.shape[row_axis];
  const std::int64_t planes = to.elements() / (rows * to.shape[last]);
  for (std::int64_t plane = 0; plane < planes; ++plane) {
    const auto plane_of = [&]<class T>(T, const TensorView& view) {
      std::int64_t offset = 0;
      std::int64_t rest = plane;
      for (int axis = last - 1; axis >= 0; --axis) {
        if (axis == row_axis) continue;
        offset += rest % view.shape[axis] * view.strides[axis];
        rest /= view.shape[axis];
      }
      return Plane<T>{static_cast<std::byte*>(view.data) + offset * std::int64_t{sizeof(T)},
                      row_axis < 0 ? 0 : view.strides[row_axis], view.strides[last]};
    };
    visit(plane_of(To{}, to), plane_of(From{}, from), rows, to.shape[last]);
  }
}

template <class To, class From>
[[gnu::noinline]] void copy_rows(Plane<To> to, Plane<From> from, std::int64_t rows, std::int64_t columns) {
  for (std::int64_t row = 0; row < rows; ++row) {
    if (to.column_stride != 1 || from.column_stride != 1) {
      for (std::int64_t i = 0; i < columns; ++i) to.set(row, i, convert<To>(from.get(row, i)));
    } else if constexpr (std::is_same_v<To, From>) {
      std::memmove(to.at(row, 0), from.at(row, 0), columns * sizeof(To));
    } else {
      // Constant strides let the loop be vectorised.
      const Plane<To> target{to.at(row, 0), 0, 1};
      const Plane<From> source{from.at(row, 0), 0, 1};
      for (std::int64_t i = 0; i < columns; ++i) target.set(0, i, convert<To>(source.get(0, i)));
    }
  }
}

// Transposes tile by tile through a small buffer, so that each cache line of either side is touched only once.
template <class To, class From>
void copy_transposed(Plane<To> to, Plane<From> from, std::int64_t rows, std::int64_t columns) {
  alignas(64) std::byte buffer[kTile * kTile * sizeof(To)];
  const Plane<To> tile{buffer, kTile, 1};
  for (std::int64_t row = 0; row < rows; row += kTile) {
    for (std::int64_t column = 0; column < columns; column += kTile) {
      const std::int64_t tile_rows = std::min(kTile, rows - row);
      const std::int64_t tile_columns = std::min(kTile, columns - column);
      copy_rows(tile, from.from(row, column).transposed(), tile_columns, tile_rows);
      copy_rows(to.from(row, column), tile.transposed(), tile_rows, tile_columns);
    }
  }
}

template <class To, class From>
void copy_as(const Transfer& transfer) {
  const int last = transfer.to.ndim - 1;
  const int source_fastest = fastest_axis(transfer.from);
  if (source_fastest == last) {
    for_each_plane<To, From>(transfer, last - 1, copy_rows<To, From>);
  } else {
    for_each_plane<To, From>(transfer, source_fastest, copy_transposed<To, From>);
  }
}

// Without their signs, floats order as their bits do, with NaN above infinity. So only the largest needs a look.
template <class T>
bool all_finite(const TensorView& tensor, DType dtype) {
  using Bits = std::conditional_t<sizeof(T) == 2, std::int16_t, std::int32_t>;
  const auto largest_in = [](Plane<Bits> line, std::int64_t columns) {
    Bits largest = 0;
    for (std::int64_t i = 0; i < columns; ++i) {
      largest = std::max<Bits>(largest, line.get(0, i) & std::numeric_limits<Bits>::max());
    }
    return largest;
  };
  Bits largest = 0;
  const auto scan = [&](Plane<Bits> plane, Plane<Bits> /*same*/, std::int64_t rows, std::int64_t columns) {
    for (std::int64_t row = 0; row < rows; ++row) {
      largest = std::max(largest, plane.column_stride == 1 ? largest_in({plane.at(row, 0), 0, 1}, columns)
                                                           : largest_in(plane.from(row, 0), columns));
    }
  };
  const Transfer walk = simplified({tensor, tensor}, &Transfer::from);
  for_each_plane<Bits, Bits>(walk, walk.to.ndim - 2, scan);
  return is_finite_as(dtype, convert<float>(bits_as<T>(largest)));
}

class HostRuntime final : public Runtime {
 public:
  std::string device_name() const override { return "CPU"; }

  void* allocate(std::size_t bytes) const override {
    // Huge pages spare most page faults at load, and most TLB misses when the weights are read.
    const bool huge = bytes >= 2 * kHugePage;
    void* memory = nullptr;
    if (posix_memalign(&memory, huge ? kHugePage : 256, bytes) != 0) {
      fail(ErrorCode::kOutOfMemory, "cannot allocate {} bytes of host memory", bytes);
    }
    if (huge) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
    return memory;
  }
  void release(void* memory) const noexcept override { std::free(memory); }
  void fill(void* memory, int byte, std::size_t bytes, Stream /*stream*/) const override {
    if (bytes > 0) std::memset(memory, byte, bytes);
  }

  void copy(std::span<const Transfer> transfers, Stream /*stream*/) const override {
    for (const Transfer& given : transfers) {
      if (given.to.elements() == 0) continue;
      const Transfer transfer = simplified(given, &Transfer::to);
      const auto run = [&]<class To, class From>(To, From) { copy_as<To, From>(transfer); };
      if (is_float(given.to.dtype)) {
        with_float_type(given.to.dtype,
                        [&](auto to) { with_float_type(given.from.dtype, [&](auto from) { run(to, from); }); });
      } else {
        with_integer_type(given.to.dtype,
                          [&](auto to) { with_integer_type(given.from.dtype, [&](auto from) { run(to, from); }); });
      }
    }
  }

  void patch(std::span<const Patch> patches, Stream /*stream*/) const override {
    for (const Patch& patch : patches) std::memcpy(patch.to, patch.from, patch.bytes);
  }

  std::optional<std::size_t> find_non_finite(std::span<const TensorView> tensors, DType dtype,
                                             Stream /*stream*/) const override {
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const TensorView& tensor = tensors[index];
      if (tensor.elements() == 0) continue;
      if (!with_float_type(tensor.dtype, [&]<class T>(T) { return all_finite<T>(tensor, dtype); })) return index;
    }
    return std::nullopt;
  }

  void synchronize(Stream /*stream*/) const override {}
  void synchronize_all() const override {}
  std::uint64_t capture_id(Stream /*stream*/) const override { return 0; }
  void keep_for_graph(std::shared_ptr<const void> /*object*/, Stream /*stream*/) const override {}
  std::shared_ptr<FaultFlags> make_fault_flags() const override { return std::make_shared<FaultFlags>(); }
};

}  // namespace

const Runtime& host_runtime() {
  return process_wide([] { return HostRuntime(); });
}

}  // namespace moiety
