#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cpu/quantized_weights.hpp"
#include "backends/cpu/rows.hpp"

namespace moiety::cpu {

/// Whether the kernels can read this [E, out, in] tensor where it lies.
inline bool has_contiguous_rows(const TensorView& weight) { return weight.strides[2] == 1 || weight.shape[2] == 1; }

/// Of an [E, out, in] tensor with contiguous rows.
Matrix matrix_of(const TensorView& weight, std::int64_t expert);

/// Copies an [E, out, in] tensor of any strides to a contiguous one of the same type.
void copy_weights(const TensorView& to, const TensorView& from, int threads);

/// One projection of every expert: read in place if its rows are contiguous, and else from a copy.
class Weights {
 public:
  Weights(const Projection& projection, int threads);

  bool defined() const { return source_.weight.defined(); }
  std::int64_t outputs() const { return source_.out(); }
  std::int64_t inputs() const { return source_.in(); }
  WeightFormat format() const { return source_.quantization.format; }
  /// Null for plain weights.
  const QuantizedWeights* quantized() const { return quantized_ ? &*quantized_ : nullptr; }
  bool reorders() const { return quantized_ && quantized_->reorders(); }
  /// Of plain weights.
  const TensorView& plain() const { return copied() ? copy_.view() : source_.weight; }
  Matrix matrix(std::int64_t expert) const { return matrix_of(plain(), expert); }
  const TensorView& bias() const { return source_.bias; }

  std::size_t copied_bytes() const { return quantized_ ? quantized_->copied_bytes() : copy_.bytes(); }
  void refresh(int threads);
  /// Whether the kernels do better with a copy of quantised weights than with the originals.
  bool wants_copy(const Multiplier& multiplier) const {
    return reorders() || (quantized_ && multiplier.reads_packed && quantized_->packable());
  }
  void detach_quantized(const Multiplier& multiplier, int threads) {
    if (quantized_) quantized_->detach(multiplier.reads_packed, threads);
  }

 private:
  bool copied() const { return copy_.view().defined(); }

  Projection source_;
  Tensor copy_;
  std::optional<QuantizedWeights> quantized_;
};

}  // namespace moiety::cpu
