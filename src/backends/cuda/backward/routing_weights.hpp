// The gradients of the routing weights.
#pragma once

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// Rows of 16-bit values that start on 16 bytes and are padded to them.
struct Rows {
  std::uint16_t* data;
  std::int64_t pitch;  // elements
};

/// What both kernels know of an expert set.
struct Pairs {
  DType dtype;
  int count;
  int top_k;
  const int* row_of_pair;
  Strided weights;           // [T, k]; 1 where not given
  Strided weights_gradient;  // optional, to write
};

/// Where the weight, times `scale`, multiplies the expert's output.
struct OutputWeightGradient {
  Pairs pairs;
  float scale;
  ActivationGradient activation;

  // Down's bias is part of what the routing weight multiplies.
  Strided down_bias;
  ExpertLookup experts;
  Rows output_gradient;  // by token, or else by pair
  int pairs_per_output;
  int outputs;  // H
};

void launch_output_weight_gradient(const OutputWeightGradient& params, Stream stream);

/// For `weight_on_input`: the weight's gradient is the input times the gradient of the weighted input. The factors'
/// gradients need the weight too, so this also multiplies the pair's shrunk rows by it.
struct InputWeightGradient {
  Pairs pairs;
  int inputs;           // H
  Rows input;           // by token
  Rows input_gradient;  // in sorted order
  std::uint16_t* shrunk[2];
  int planes;
};

void launch_input_weight_gradient(const InputWeightGradient& params, Stream stream);

}  // namespace moiety::cuda
