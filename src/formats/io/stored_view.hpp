// A strided view of a tensor that is still in its file.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "formats/io/file.hpp"
#include "moiety/tensor.hpp"

namespace moiety::formats {

/// It is sliced like a TensorView, and nothing is read until a part is copied out. It can also stand for a tensor in
/// memory, so that one piece of code serves both.
class StoredView : private TensorView {
 public:
  using TensorView::defined;
  using TensorView::dtype;
  using TensorView::elements;
  using TensorView::ndim;
  using TensorView::shape;

  StoredView() = default;
  StoredView(const TensorView& in_memory) : TensorView(in_memory) {}  // NOLINT(google-explicit-constructor)
  /// The tensor called `name`, which has this `outline` and starts at byte `offset`.
  StoredView(const File& file, std::string_view name, std::int64_t offset, const TensorView& outline);

  StoredView select(int axis, std::int64_t index) const { return with(TensorView::select(axis, index)); }
  StoredView slice(int axis, std::int64_t begin, std::int64_t count, std::int64_t step = 1) const {
    return with(TensorView::slice(axis, begin, count, step));
  }
  StoredView transpose(int first, int second) const { return with(TensorView::transpose(first, second)); }
  StoredView repeat(int axis) const { return with(TensorView::repeat(axis)); }
  /// Stands for values that were read from this tensor, and keeps its name for messages.
  StoredView replaced_by(const TensorView& in_memory) const;

  /// As `moiety::copy`, and throws if a value of a file's tensor is not finite in the dtype that it is narrowed to.
  void copy_to(const TensorView& to) const;
  /// The view itself if it is in memory, or else a copy on the host that `storage` keeps.
  TensorView in_memory(std::vector<Tensor>& storage) const;
  /// Throws if `values`, which were read from this tensor, would be narrowed to `target` and not be finite there.
  void check_narrowing(const TensorView& values, DType target) const;

 private:
  StoredView with(const TensorView& view) const;

  const File* file_ = nullptr;
  std::string_view name_;
  bool in_file_ = false;  // then `data` is no address, but an offset in the file
};

/// "[4, 64]"
std::string sizes_text(std::span<const std::int64_t> sizes);
std::string shape_text(const StoredView& view);

}  // namespace moiety::formats
