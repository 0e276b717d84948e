// From a problem and a call to kernel parameters: the part that is the same for every path.
#pragma once

#include <cstdint>

#include "backends/cuda/combine/combine.hpp"
#include "backends/cuda/weights/device_weights.hpp"
#include "core/arena.hpp"
#include "core/builtin.hpp"

namespace moiety::cuda {

/// The sizes that a workspace depends on. It throws if the batch is too long for the kernels to index.
ExpertsParams describe_sizes(const Problem& problem, std::int64_t tokens, int top_k);
/// Adds each GEMM's shape, weights and biases, and the activation.
void describe_weights(const Problem& problem, const DeviceWeights& weights, ExpertsParams& params);
/// Adds the routing and the adapters. It must follow `describe_weights`.
void describe_batch(const Batch& batch, const Fused& fused, ExpertsParams& params);

/// Room for [tokens, top_k, width] values, in rows that start on 16 bytes.
TensorView take_rows(Arena& arena, DType dtype, Device device, std::int64_t tokens, int top_k, std::int64_t width);
/// Room for `GemmParams::shrunk`.
std::uint16_t* take_shrunk(Arena& arena, int rows, const GemmParams& gemm);
/// Room for a copy of the batch's input, [tokens, inputs] in the weights' dtype.
TensorView take_input(Arena& arena, const Problem& problem, std::int64_t tokens);
/// Whether kernels can read the batch's input in place. If not, `launch_convert_input` makes that copy.
bool can_gather(const TensorView& input, DType dtype);

/// Throws if the token producers cannot number the rows of some GEMM's input.
void check_gathered_bytes(const ExpertsParams& params);

/// The combine of the down GEMMs' outputs.
Combine describe_combine(const Problem& problem, const Call& call, const ExpertsParams& params, const LiveRows& live);

}  // namespace moiety::cuda
