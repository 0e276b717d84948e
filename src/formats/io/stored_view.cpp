#include "formats/io/stored_view.hpp"

#include <algorithm>

#include "core/runtime.hpp"
#include "core/transfer.hpp"

namespace moiety::formats {
namespace {

// What cannot be read straight into place passes through a buffer of about this size, which stays in the cache.
constexpr std::int64_t kPieceBytes = 1 << 20;
// A transposing copy works on tiles of this many rows.
constexpr std::int64_t kLeastRows = 64;
// Rows with gaps this long between them are read one by one. Shorter gaps cost less to read than a system call does.
constexpr std::int64_t kLongGapBytes = 4096;

std::int64_t offset_of(const TensorView& stored) { return reinterpret_cast<std::intptr_t>(stored.data); }

// The bytes from the view's first entry to its last, with the gaps between them.
std::int64_t spanned_bytes(const TensorView& view) {
  std::int64_t last = 0;
  for (int axis = 0; axis < view.ndim; ++axis) last += (view.shape[axis] - 1) * view.strides[axis];
  return (last + 1) * size_of(view.dtype);
}

Tensor like(const TensorView& view) { return {view.dtype, {}, std::span(view.shape).first(view.ndim)}; }

// `to` is contiguous, on the host, and of the same dtype. The axes of `stored` are in the file's order.
void gather(const File& file, const TensorView& to, TensorView stored) {
  if (stored.is_contiguous()) return file.read(offset_of(stored), spanned_bytes(stored), to.data);
  const std::int64_t row_bytes = stored.strides[0] * size_of(stored.dtype);
  if (stored.ndim > 1 && row_bytes - spanned_bytes(stored.select(0, 0)) >= kLongGapBytes) {
    for (std::int64_t row = 0; row < stored.shape[0]; ++row) gather(file, to.select(0, row), stored.select(0, row));
    return;
  }
  const Tensor spanned(DType::kU8, {}, {spanned_bytes(stored)});
  file.read(offset_of(stored), spanned_bytes(stored), spanned.view().data);
  stored.data = spanned.view().data;
  copy(to, stored);
}

}  // namespace

StoredView::StoredView(const File& file, std::string_view name, std::int64_t offset, const TensorView& outline)
    : TensorView(outline), file_(&file), name_(name), in_file_(true) {
  data = reinterpret_cast<void*>(offset);
}

StoredView StoredView::with(const TensorView& view) const {
  StoredView result = *this;
  static_cast<TensorView&>(result) = view;
  return result;
}

StoredView StoredView::replaced_by(const TensorView& in_memory) const {
  StoredView result = with(in_memory);
  result.in_file_ = false;
  return result;
}

void StoredView::check_narrowing(const TensorView& values, DType target) const {
  const bool narrows =
      is_float(values.dtype) && values.dtype != DType::kF16 && target != values.dtype && target != DType::kF32;
  if (file_ != nullptr && narrows && host_runtime().find_non_finite({&values, 1}, target, {})) {
    bad_file(file_->path(), "tensor {} has values that are not finite as {}; load it with a wider dtype",
             in_quotes(name_), name_of(target));
  }
}

void StoredView::copy_to(const TensorView& to) const {
  if (!in_file_) {
    check_narrowing(*this, to.dtype);
    return copy(to, *this);
  }
  if (elements() == 0) return;
  const auto [target, stored] = simplified({to, *this}, &Transfer::from);
  const bool in_place =
      target.device.kind == DeviceKind::kCpu && target.dtype == stored.dtype && target.is_contiguous();
  const std::int64_t row_bytes = stored.strides[0] * size_of(stored.dtype);
  const std::int64_t step = std::min(stored.shape[0], std::max(kPieceBytes / row_bytes, kLeastRows));
  const Tensor buffer = in_place ? Tensor() : like(stored.slice(0, 0, step));
  for (std::int64_t first = 0; first < stored.shape[0]; first += step) {
    const std::int64_t rows = std::min(step, stored.shape[0] - first);
    const TensorView piece = in_place ? target.slice(0, first, rows) : buffer.view().slice(0, 0, rows);
    gather(*file_, piece, stored.slice(0, first, rows));
    if (in_place) continue;
    check_narrowing(piece, target.dtype);
    copy(target.slice(0, first, rows), piece);
  }
}

TensorView StoredView::in_memory(std::vector<Tensor>& storage) const {
  if (!in_file_) return *this;
  const TensorView values = storage.emplace_back(like(*this));
  copy_to(values);
  return values;
}

std::string sizes_text(std::span<const std::int64_t> sizes) {
  std::string result;
  for (const std::int64_t size : sizes) result += text("{}{}", result.empty() ? "" : ", ", size);
  return "[" + result + "]";
}

std::string shape_text(const StoredView& view) { return sizes_text(std::span(view.shape).first(view.ndim)); }

}  // namespace moiety::formats
