#include <cstdlib>
#include <cstring>

#include "core/numeric.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

// Calls visit(row) with the offsets of each run along the last axis.
template <class Visit>
void for_each_row(const TensorView& first, const TensorView& second, Visit visit) {
  const std::int64_t columns = first.shape[first.ndim - 1];
  const std::int64_t rows = columns == 0 ? 0 : first.elements() / columns;
  for (std::int64_t row = 0; row < rows; ++row) {
    std::int64_t first_offset = 0;
    std::int64_t second_offset = 0;
    std::int64_t rest = row;
    for (int axis = first.ndim - 2; axis >= 0; rest /= first.shape[axis--]) {
      first_offset += rest % first.shape[axis] * first.strides[axis];
      second_offset += rest % first.shape[axis] * second.strides[axis];
    }
    visit(first_offset, second_offset);
  }
}

void convert(std::byte* to, DType to_dtype, const std::byte* from, DType from_dtype) {
  std::int64_t source = 0;  // a file's tensors need not be aligned
  std::memcpy(&source, from, size_of(from_dtype));
  if (is_float(to_dtype) && to_dtype != from_dtype) {
    float value = 0;
    std::memcpy(&value, &source, sizeof(value));
    const auto bits = static_cast<std::uint16_t>(source);
    store_float(to, to_dtype, 0, from_dtype == DType::kF32 ? value : load_float(&bits, from_dtype, 0));
    return;
  }
  if (from_dtype == DType::kI32) source = static_cast<std::int32_t>(source);
  std::memcpy(to, &source, size_of(to_dtype));
}

class HostRuntime final : public Runtime {
 public:
  std::string device_name() const override { return "CPU"; }

  void* allocate(std::size_t bytes) const override {
    void* memory = std::aligned_alloc(256, round_up(bytes, 256));
    if (memory == nullptr) fail(ErrorCode::kOutOfMemory, "cannot allocate {} bytes of host memory", bytes);
    return memory;
  }
  void release(void* memory) const noexcept override { std::free(memory); }
  void fill(void* memory, int byte, std::size_t bytes, Stream /*stream*/) const override {
    std::memset(memory, byte, bytes);
  }

  void copy(std::span<const Transfer> transfers, Stream /*stream*/) const override {
    for (const Transfer& transfer : transfers) {
      const TensorView& to = transfer.to;
      const TensorView& from = transfer.from;
      const int last = to.ndim - 1;
      for_each_row(to, from, [&](std::int64_t to_offset, std::int64_t from_offset) {
        std::byte* target = static_cast<std::byte*>(to.data) + to_offset * size_of(to.dtype);
        const std::byte* source = static_cast<const std::byte*>(from.data) + from_offset * size_of(from.dtype);
        if (to.dtype == from.dtype && to.strides[last] == 1 && from.strides[last] == 1) {
          std::memmove(target, source, to.shape[last] * size_of(to.dtype));
          return;
        }
        for (std::int64_t i = 0; i < to.shape[last]; ++i) {
          convert(target + i * to.strides[last] * size_of(to.dtype), to.dtype,
                  source + i * from.strides[last] * size_of(from.dtype), from.dtype);
        }
      });
    }
  }

  void patch(std::span<const Patch> patches, Stream /*stream*/) const override {
    for (const Patch& patch : patches) std::memcpy(patch.to, patch.from, patch.bytes);
  }

  std::optional<std::size_t> find_non_finite(std::span<const TensorView> tensors, DType dtype,
                                             Stream /*stream*/) const override {
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const TensorView& tensor = tensors[index];
      const int last = tensor.ndim - 1;
      bool finite = true;
      for_each_row(tensor, tensor, [&](std::int64_t offset, std::int64_t /*same*/) {
        for (std::int64_t i = 0; i < tensor.shape[last]; ++i) {
          finite &= is_finite_as(dtype, load_float(tensor.data, tensor.dtype, offset + i * tensor.strides[last]));
        }
      });
      if (!finite) return index;
    }
    return std::nullopt;
  }

  void synchronize(Stream /*stream*/) const override {}
  bool is_capturing(Stream /*stream*/) const override { return false; }
};

}  // namespace

const Runtime& host_runtime() {
  static const HostRuntime runtime;
  return runtime;
}

}  // namespace moiety
