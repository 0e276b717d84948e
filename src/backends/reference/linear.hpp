// Products with weights and with adapters, in double precision.
#pragma once

#include <array>
#include <cstdint>

#include "core/builtin.hpp"
#include "core/weight_reader.hpp"

namespace moiety::reference {

/// A row of a tensor, of any float type.
struct Row {
  const void* data;
  DType dtype;
  std::int64_t start;
  std::int64_t stride = 1;

  double operator[](std::int64_t index) const { return load_float(data, dtype, start + index * stride); }
};

inline Row row_of(const TensorView& matrix, std::int64_t row) {
  return {matrix.data, matrix.dtype, row * matrix.strides[0], matrix.strides[1]};
}
inline Row row_of(const TensorView& stack, std::int64_t matrix, std::int64_t row) {
  return {stack.data, stack.dtype, matrix * stack.strides[0] + row * stack.strides[1], stack.strides[2]};
}

template <class Vector>
double dot(const Row& row, const Vector& vector, std::int64_t size) {
  double sum = 0;
  for (std::int64_t i = 0; i < size; ++i) sum += row[i] * vector[i];
  return sum;
}

/// scale * B A x, for one token's adapter on one expert's matrix. It is zero where the token has no such adapter.
class LoraTerm {
 public:
  template <class Vector>
  LoraTerm(const Factors* table, DType dtype, const SlotLookup& slots, std::int64_t token, int expert, const Vector& x,
           std::int64_t size)
      : dtype_(dtype), expert_(expert) {
    const int slot = table == nullptr ? kNone : slots.slot_of(token);
    if (slot < 0) return;
    factors_ = table[slot];
    factors_.rank = slots.rank_of(slot, factors_.rank);
    for (std::int64_t rank = 0; rank < factors_.rank; ++rank) {
      const Row a{factors_.a, dtype, expert * factors_.a_expert_stride + rank * factors_.a_row_stride};
      shrunk_[rank] = factors_.scale * dot(a, x, size);
    }
  }

  double operator[](std::int64_t row) const {
    const Row b{factors_.b, dtype_, expert_ * factors_.b_expert_stride + row * factors_.b_row_stride};
    return dot(b, shrunk_, factors_.rank);
  }

  /// With the rank that the batch reads.
  const Factors& factors() const { return factors_; }
  /// scale * A x
  const double* shrunk() const { return shrunk_.data(); }

 private:
  Factors factors_;
  DType dtype_;
  int expert_;
  std::array<double, kMaxRank> shrunk_;
};

/// y = W x + bias + scale * B A x
inline void multiply(const Projection& projection, int expert, const LoraTerm& term, const double* x, double* y) {
  const WeightReader weights(projection);
  for (std::int64_t row = 0; row < projection.out(); ++row) {
    const double bias = projection.bias.defined() ? row_of(projection.bias, expert)[row] : 0;
    double product = 0;
    for (std::int64_t i = 0; i < projection.in(); ++i) product += weights.value(expert, row, i) * x[i];
    y[row] = product + bias + term[row];
  }
}

/// Calls body(0) to body(count - 1). One thread stays clear of OpenMP, which would allocate a team for it.
template <class Body>
void for_each_index(std::int64_t count, int threads, Body body) {
  if (threads == 1) {
    for (std::int64_t index = 0; index < count; ++index) body(index);
    return;
  }
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (std::int64_t index = 0; index < count; ++index) body(index);
}

}  // namespace moiety::reference
