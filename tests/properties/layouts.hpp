// Puts plain host tensors on a device in awkward layouts. Every gap holds 0xFF bytes, which are NaN.
#pragma once

#include "properties/scenario.hpp"

namespace moiety::test {

/// A view, and all the memory around it.
struct Placed {
  TensorView view;
  TensorView memory;
};

/// Its values are 0xFF bytes too.
Placed make_placed(Tensors& tensors, Device device, DType dtype, const Shape& shape, CallLayout layout);
/// An undefined view stays so.
Placed place(Tensors& tensors, Device device, const TensorView& values, DType dtype, CallLayout layout);
LayerWeights place(Tensors& tensors, Device device, const LayerWeights& weights, WeightLayout layout);
/// As the pool can read it in place.
Adapter place(Tensors& tensors, Device device, const Adapter& adapter);

/// The values of the view, and whether the memory around it is still untouched.
struct Contents {
  std::vector<float> values;
  bool gaps_intact;
};
Contents contents_of(const Placed& placed);

}  // namespace moiety::test
