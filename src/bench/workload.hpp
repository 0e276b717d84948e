// Random weights, adapters and batches, on the device.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "bench/machine.hpp"
#include "moiety/experts.hpp"

namespace moiety::bench {

inline constexpr int kAdapters = 8;

/// Experts with SiLU, and `kAdapters` adapters whose effect is about as large as the experts' output.
class Model {
 public:
  Model(const Machine& machine, const Shape& shape, const WeightKind& kind);
  /// Throws unless the model, a pool of its adapters and batches of `tokens` fit in the machine's free memory.
  static void require_memory(const Machine& machine, const Shape& shape, const WeightKind& kind, std::int64_t tokens);

  const Machine& machine() const { return machine_; }
  const Shape& shape() const { return shape_; }
  const WeightKind& kind() const { return kind_; }
  DType dtype() const { return weights_.dtype(); }
  ExpertsConfig config() const { return {.top_k = static_cast<int>(shape_.top_k)}; }
  const ExpertWeights& weights() const { return weights_; }
  const Adapter& adapter(int index) const { return adapters_[index]; }

  Options options(int slots = Options{}.max_adapters) const;
  /// The experts with a pool of that many slots, all free.
  Experts experts(int slots = Options{}.max_adapters) const;
  /// Loads adapter i into slot i, and returns the slots.
  std::vector<int> load_adapters(AdapterPool& pool) const;

 private:
  TensorView random_matrices(DType dtype, std::int64_t rows, std::int64_t columns, float gain);

  const Machine& machine_;
  Shape shape_;
  WeightKind kind_;
  std::vector<Tensor> memory_;
  ExpertWeights weights_;
  std::vector<Adapter> adapters_;
};

/// Batches of one size that run in turn, each with its own routing, so that none finds its weights in a cache.
/// The inputs and routings depend only on the shape and the size.
struct Batches {
  /// Each token draws one of the model's first `slots.size()` adapters, which lies in that slot. A slot of -1 is no
  /// adapter. Without slots, the batches carry no adapter ids at all.
  Batches(const Model& model, std::int64_t tokens, std::span<const int> slots = {});

  Batch operator[](std::int64_t index) const;
  /// The mean over the batches.
  double floor_us(const Model& model, const Rates& rates) const;

  std::int64_t count;
  std::int64_t tokens;
  Tensor input;                        ///< [count, T, H]
  Tensor output;                       ///< [count, T, H]
  Tensor expert_ids;                   ///< [count, T, k]
  Tensor weights;                      ///< [count, T, k]
  Tensor slot_ids;                     ///< [count, T]
  std::vector<std::int32_t> adapters;  ///< [count * T]: the model's adapter for each token, or -1
};

/// A contiguous copy on the host, as float or std::int32_t.
template <class T>
std::vector<T> download(const TensorView& view, Stream stream) {
  std::vector<T> values(view.elements());
  const DType dtype = is_float(view.dtype) ? DType::kF32 : DType::kI32;
  copy(TensorView::contiguous(values.data(), dtype, {}, std::span(view.shape.data(), view.ndim)), view, stream);
  return values;
}

}  // namespace moiety::bench
