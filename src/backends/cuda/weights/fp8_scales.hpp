#pragma once

#include "backends/cuda/params/experts_params.hpp"
#include "core/weight_reader.hpp"

namespace moiety::cuda {

/// The scales of an FP8 matrix whose codes are read in place, copied into the one form that the kernel takes.
class Fp8Scales {
 public:
  Fp8Scales() = default;
  explicit Fp8Scales(const Projection& projection);

  const Fp8ScaleTable& table() const { return table_; }
  std::size_t bytes() const { return values_.bytes(); }
  void refresh(Stream stream) const;

 private:
  WeightReader source_;
  Tensor values_;
  Fp8ScaleTable table_{};
};

}  // namespace moiety::cuda
