#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/kernels.hpp"

namespace moiety::cpu {

/// Whether its groups are of a size that only the kernels for f32 operands take.
bool needs_f32_operands(const Projection& projection);

/// Whether weights of this format need `Multiplier::append_fixed_point` on their operands.
bool needs_fixed_point(const Multiplier& multiplier, WeightFormat format);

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
  /// Whether its codes come in whole packed panels.
  bool packable() const { return source_.out() % kPanelWidth == 0 && source_.in() % kPackedDepth == 0; }
  /// Copies what it still reads in place, and forgets the source. With `pack`, packable codes are packed.
  void detach(bool pack, int threads);

 private:
  struct Part {
    TensorView source;
    Tensor copy;

    const TensorView& view() const { return copy.view().defined() ? copy.view() : source; }
    void allocate();
    void refresh() const;
  };

  void sort_inputs(int threads);
  void pack_codes(int threads);

  Projection source_;
  Part codes_;
  Part scales_;
  Part zeros_;
  Part global_scale_;
  Tensor order_;
  bool detached_ = false;
  bool packed_ = false;
};

}  // namespace moiety::cpu
