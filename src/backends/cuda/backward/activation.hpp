// The steps of a backward pass that take one pair at a time: the activation's gradient, and the routing weight's.
#pragma once

#include "backends/cuda/params/experts_params.hpp"

namespace moiety::cuda {

/// Rows of 16-bit values that start on 16 bytes and are padded to them.
struct Rows {
  std::uint16_t* data;
  std::int64_t pitch;  // elements
};

/// What both steps know of an expert set.
struct Pairs {
  DType dtype;
  int count;
  int top_k;
  const int* row_of_pair;
  Strided weights;           // [T, k]; 1 where not given
  Strided weights_gradient;  // optional, to write
};

/// With g the output's gradient, h the activations and w the pair's weight times `scale`.
struct ActivationGradient {
  Pairs pairs;
  float scale;
  Activation activation;
  bool gated;
  int width;
  Preactivations kept;
  Rows hidden;       // in sorted order. It holds g times the adapted down, and becomes w h, for down's factors
  Rows gate_up;      // in sorted order, to write: the gradient of gate and then of up, each padded with zeros
  int padded_width;  // where up's begins

  // Down's bias is part of what the routing weight multiplies.
  Strided down_bias;
  ExpertLookup experts;
  Rows output_gradient;  // by token, or else by pair
  int pairs_per_output;
  int outputs;  // H
};

void launch_activation_gradient(const ActivationGradient& params, Stream stream);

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
