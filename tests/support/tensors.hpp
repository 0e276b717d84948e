#pragma once

#include <cstdint>
#include <vector>

#include "moiety/layer.hpp"

namespace moiety::test {

using Shape = std::vector<std::int64_t>;

/// Makes tensors, on the host unless told otherwise, and keeps them alive. Its random values follow from its seed.
class Tensors {
 public:
  explicit Tensors(std::uint64_t seed = 1) : state_(seed) {}

  /// From `lowest` to `highest`, both included.
  std::int64_t pick(std::int64_t lowest, std::int64_t highest);

  /// Every byte is 0xFF: NaN as a float, -1 as an integer.
  TensorView dirty(DType dtype, const Shape& shape, Device device = {});
  TensorView filled(DType dtype, const Shape& shape, float value);
  TensorView floats(const Shape& shape, const std::vector<float>& values, DType dtype = DType::kF32);
  TensorView ids(const Shape& shape, const std::vector<std::int64_t>& values, DType dtype = DType::kI32);
  /// Uniform, with a mean of 0.
  TensorView random(DType dtype, const Shape& shape, float deviation = 1);
  TensorView random_ids(const Shape& shape, std::int64_t lowest, std::int64_t highest, DType dtype = DType::kI32);
  /// A contiguous copy.
  TensorView clone(const TensorView& view, DType dtype, Device device = {});

  /// The same view if it is there already, or else a copy with the same strides and the same offset from 256 bytes.
  TensorView to(Device device, const TensorView& view);
  Routing to(Device device, const Routing& routing);
  AdapterChoice to(Device device, const AdapterChoice& choice);
  Projection to(Device device, const Projection& projection);
  ExpertWeights to(Device device, const ExpertWeights& weights);
  LayerWeights to(Device device, const LayerWeights& weights);
  /// Gate and up that share an A still do.
  Adapter to(Device device, const Adapter& adapter);

  /// Dirty, and aligned to no more than the 16 bytes that the API asks for.
  Workspace workspace(std::size_t bytes, Device device = {});

 private:
  std::uint64_t next();
  TensorView make(DType dtype, const Shape& shape, Device device = {});

  std::uint64_t state_;
  std::vector<Tensor> kept_;
};

Shape shape_of(const TensorView& view);
/// In row-major order, from any device.
std::vector<float> values_of(const TensorView& view);
std::vector<std::int64_t> ids_of(const TensorView& view);
/// Sets every element, on any device.
void fill(const TensorView& view, float value);

}  // namespace moiety::test
