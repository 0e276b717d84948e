// Random weights and adapters, on the device.
#pragma once

#include <cstdint>
#include <span>
#include <string>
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
  /// The same weights, with these adapters.
  Model with_adapters(const std::vector<AdapterForm>& forms) const;
  /// The same integer weights and adapters, with a random order of inputs for each expert.
  Model with_act_order() const;

  const Machine& machine() const { return machine_; }
  const Shape& shape() const { return shape_; }
  const WeightKind& kind() const { return kind_; }
  DType dtype() const { return weights_.dtype(); }
  ExpertsConfig config() const { return {.top_k = static_cast<int>(shape_.top_k)}; }
  const ExpertWeights& weights() const { return weights_; }
  const Adapter& adapter(int index) const { return adapters_[index]; }
  const std::vector<AdapterForm>& adapter_forms() const { return forms_; }

  Options options(int slots = Options{}.max_adapters) const;
  /// The experts with a pool of that many slots, all free.
  Experts experts(int slots = Options{}.max_adapters) const;
  /// Loads adapter i into slot i, and returns the slots.
  std::vector<int> load_adapters(AdapterPool& pool) const;
  /// As `load_adapters`, but the pool reads them in place wherever its copy would have the same layout.
  std::vector<int> attach_adapters(AdapterPool& pool) const;

 private:
  TensorView random_matrices(std::int64_t count, std::int64_t rows, std::int64_t columns, float gain);
  void draw_adapters(const std::vector<AdapterForm>& forms);

  const Machine& machine_;
  Shape shape_;
  WeightKind kind_;
  std::vector<Tensor> memory_;
  ExpertWeights weights_;
  std::vector<Adapter> adapters_;
  std::vector<AdapterForm> forms_;
};

/// How many batches of that size run in turn.
std::int64_t batches_for(Device device, std::int64_t tokens);
/// Throws unless the machine has so much memory free.
void require_bytes(const Machine& machine, const std::string& what, double bytes);

/// A contiguous copy on the host, as float or std::int32_t.
template <class T>
std::vector<T> download(const TensorView& view, Stream stream) {
  std::vector<T> values(view.elements());
  const DType dtype = is_float(view.dtype) ? DType::kF32 : DType::kI32;
  copy(TensorView::contiguous(values.data(), dtype, {}, std::span(view.shape.data(), view.ndim)), view, stream);
  return values;
}

}  // namespace moiety::bench
