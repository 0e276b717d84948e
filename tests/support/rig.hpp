// Runs any back end on host tensors, with a dirty workspace and a dirty output.
#pragma once

#include <string>

#include "support/tensors.hpp"

namespace moiety::test {

inline bool is_gpu(const std::string& backend) { return backend.starts_with("cuda"); }
/// A test's name can hold no hyphen.
inline std::string name_in_tests(const std::string& backend) { return backend == "cuda-sm80" ? "cuda_sm80" : backend; }
/// The GPU for its back ends, and else the CPU.
Device device_of(const std::string& backend);
/// With MOIETY_REQUIRE_GPU set it throws in place of answering no, so that a test fails where it would be skipped.
bool has_gpu();

/// The weights on the back end's device, and `Experts` over them.
struct ExpertsRig {
  ExpertsRig(const std::string& backend, const ExpertsConfig& config, const LayerWeights& host_weights,
             Options options = {});

  /// Moves the batch to the device, and returns its output there. Without one, it makes an output of f32.
  TensorView run(const Batch& batch);

  ExpertsConfig config;
  Tensors tensors;
  LayerWeights weights;
  Experts experts;
};

/// A `Layer` on the back end's device.
struct LayerRig {
  LayerRig(const std::string& backend, const LayerConfig& config, const LayerWeights& host_weights,
           LayerOptions options = {});
  explicit LayerRig(Layer loaded) : layer(std::move(loaded)) {}

  /// As ExpertsRig::run. A record must be on the device already.
  TensorView run(const LayerBatch& batch);
  Routing route(const LayerBatch& batch);

  Tensors tensors;
  Layer layer;
};

}  // namespace moiety::test
