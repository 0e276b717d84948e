#include "backends/cuda/weights/plain_weights.hpp"

#include "backends/cuda/runtime/api.hpp"
#include "core/runtime.hpp"

namespace moiety::cuda {
namespace {

constexpr std::int64_t kMaxRowStride = 1 << 26;  // sixteen rows must span less than 2 GB

std::int64_t address_of(const TensorView& view) { return reinterpret_cast<std::intptr_t>(view.data); }

bool is_tma_stride(std::int64_t bytes) { return bytes > 0 && bytes % 16 == 0 && bytes < std::int64_t{1} << 40; }

bool are_readable_as_pair(const TensorView& first, const TensorView& second) {
  return is_readable_in_place(first) && first.shape[1] % 8 == 0 &&
         is_tma_stride(address_of(second) - address_of(first)) &&
         (first.shape[0] == 1 || first.strides[0] == second.strides[0]) && first.strides[1] == second.strides[1] &&
         second.strides[2] == 1;
}

}  // namespace

bool is_readable_in_place(const TensorView& matrix) {
  const auto axis_fits = [&](int axis) {
    return matrix.shape[axis] == 1 || is_tma_stride(matrix.strides[axis] * size_of(matrix.dtype));
  };
  // The kernels touch whole runs of 16 bytes, and no stride shows that the last row is padded to them.
  if (matrix.shape[2] * size_of(matrix.dtype) % 16 != 0) return false;
  return address_of(matrix) % 16 == 0 && matrix.strides[2] == 1 && axis_fits(0) && axis_fits(1) &&
         (matrix.shape[1] == 1 || matrix.strides[1] < kMaxRowStride);
}

PlainWeights::PlainWeights(const TensorView& gate, const TensorView& other) {
  const bool paired = gate.defined();
  gate_is_second_ = paired && are_readable_as_pair(other, gate);
  given_ = paired && !gate_is_second_ ? std::array{gate, other} : std::array{other, gate};
  for (TensorView& matrix : given_) {
    if (matrix.dtype == DType::kF8E4M3) matrix.dtype = DType::kU8;  // which a copy takes as it is
  }
  read_ = given_;
  if (paired ? are_readable_as_pair(given_[0], given_[1]) : is_readable_in_place(other)) return;

  const auto [experts, rows, k, unused] = other.shape;
  copy_ = Tensor(given_[0].dtype, other.device,
                 {paired ? 2 : 1, experts, round_up(rows, 8), round_up(k, 16 / size_of(other.dtype))});
  runtime_of(other.device).fill(copy_.view().data, 0, copy_.bytes(), {});
  for (int i = 0; i < (paired ? 2 : 1); ++i) read_[i] = copy_.view().select(0, i).slice(1, 0, rows).slice(2, 0, k);
  // The caller may have written the weights on any stream, so this waits for all. It may call the layer on any stream
  // too, so the copy must be finished before this returns.
  check(cudaDeviceSynchronize(), "wait for the weights");
  refresh_copy({});
  synchronize(other.device);
}

void PlainWeights::refresh_copy(Stream stream) const {
  if (copied_bytes() == 0) return;
  for (int i = 0; i < 2 && given_[i].defined(); ++i) copy(read_[i], given_[i], stream);
}

WeightRows PlainWeights::rows() const {
  const auto& [first, second] = read_;
  if (!first.defined()) return {};
  return {.matrices = {static_cast<const char*>(first.data), static_cast<const char*>(second.data)},
          .expert_pitch = first.strides[0] * size_of(first.dtype),
          .row_pitch = first.shape[1] > 1 ? static_cast<int>(first.strides[1] * size_of(first.dtype)) : 0};
}

}  // namespace moiety::cuda
