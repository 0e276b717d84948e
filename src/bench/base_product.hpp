// A dense product as a caller of `Linear::add_update` computes it on a GPU.
#pragma once

#include <memory>

#include "bench/machine.hpp"

namespace moiety::bench {

/// output [T, out] = input [T, in] times weights [out, in]. All are contiguous, and of one 16-bit type.
struct DenseOperands {
  TensorView weights;
  TensorView input;
  TensorView output;
};

class BaseProduct {
 public:
  virtual ~BaseProduct() = default;
  /// On the machine's stream.
  virtual void run(const DenseOperands& operands) const = 0;
  /// On another stream, after the work so far of the machine's. Returns an event, for which that one must then wait.
  virtual void* run_beside(const DenseOperands& operands) const = 0;
};

/// Throws if cuBLAS cannot be found.
std::unique_ptr<BaseProduct> cublas_product(const Machine& machine);

}  // namespace moiety::bench
