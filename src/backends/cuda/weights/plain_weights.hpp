#pragma once

#include "backends/cuda/params/experts_params.hpp"
#include "moiety/config.hpp"

namespace moiety::cuda {

/// Whether the kernels can read these weights, [E, out, in], by their strides.
bool is_readable_in_place(const TensorView& matrix);

/// The 16-bit or FP8 weights of one GEMM, where the kernels can read them: in place if their strides allow it, and
/// otherwise in a padded copy.
class PlainWeights {
 public:
  PlainWeights() = default;
  /// `gate` is optional.
  PlainWeights(const TensorView& gate, const TensorView& other);

  WeightRows rows() const;
  /// TMA's strides are unsigned, so whichever matrix lies first in memory comes first in a box.
  bool gate_is_second() const { return gate_is_second_; }
  /// In that order, where they are read. The second may be undefined.
  const std::array<TensorView, 2>& matrices() const { return read_; }

  std::size_t copied_bytes() const { return copy_.bytes(); }
  void refresh_copy(Stream stream) const;

 private:
  std::array<TensorView, 2> given_;
  std::array<TensorView, 2> read_;
  bool gate_is_second_ = false;
  Tensor copy_;
};

}  // namespace moiety::cuda
