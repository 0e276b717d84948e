#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/weights/pack.hpp"

namespace moiety::cuda {

/// The quantised weights of one GEMM, repacked into `PackedTiles`.
class PackedWeights {
 public:
  PackedWeights() = default;
  /// `gate` is optional.
  PackedWeights(const Projection& gate, const Projection& other);
  /// The reason why the kernels cannot take these weights, if there is one.
  static std::optional<std::string> why_not(const Projection& gate, const Projection& other, bool fp8_activations);

  const PackedTiles& packed() const { return packing_.packed; }
  /// Of the memory that it owns.
  std::size_t bytes() const {
    return data_.bytes() + matrix_scales_.bytes() + exponents_.bytes() + order_.bytes() + positions_.bytes();
  }
  void repack(Stream stream) const;
  /// From now on the packed tiles are the only copy.
  void forget_source() { has_source_ = false; }

  // These three are as in `PackedStore`.
  std::vector<std::int64_t> part_bytes() const;
  void move_to(std::span<const TensorView> parts, bool fill, Stream stream);
  void unpack(const Projection& gate, const Projection& other, Stream stream) const;

 private:
  std::vector<std::uint16_t> current_order(Stream stream) const;

  std::array<Projection, 2> matrices_;  // gate and up, or a single matrix twice
  Packing packing_{};
  bool has_source_ = false;
  Tensor data_;
  Tensor matrix_scales_;
  Tensor exponents_;
  Tensor order_;
  Tensor positions_;
};

}  // namespace moiety::cuda
