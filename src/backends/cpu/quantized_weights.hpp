#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/kernels.hpp"

namespace moiety::cpu {

/// Whether its groups are of a size that only the kernels for f32 operands take.
bool needs_f32_operands(const Projection& projection);

/// A quantised projection as the kernels read it. Each of its tensors is read in place if it can be. Act-order weights
/// are copied with their inputs sorted by group, and their operands must then be put in that order too.
class QuantizedWeights {
 public:
  QuantizedWeights(const Projection& projection, int threads);

  QuantizedPanel panel(std::int64_t expert, std::int64_t first_row) const;
  bool reorders() const { return order_.view().defined(); }
  /// If it reorders: the input that each column of an expert's panels stands for.
  const std::int32_t* order(std::int64_t expert) const {
    return static_cast<const std::int32_t*>(order_.view().data) + expert * source_.in();
  }

  std::size_t copied_bytes() const;
  void refresh(int threads);
  /// Copies what it still reads in place, and forgets the source.
  void detach();

 private:
  struct Part {
    TensorView source;
    Tensor copy;

    const TensorView& view() const { return copy.view().defined() ? copy.view() : source; }
    void allocate();
    void refresh() const;
  };

  void sort_inputs(int threads);

  Projection source_;
  Part codes_;
  Part scales_;
  Part zeros_;
  Part global_scale_;
  Tensor order_;
  bool detached_ = false;
};

}  // namespace moiety::cpu
