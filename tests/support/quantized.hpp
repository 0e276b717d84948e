// Random quantised weights, in each form that a checkpoint can have.
#pragma once

#include <string>
#include <vector>

#include "support/tensors.hpp"

namespace moiety::test {

struct Coding {
  std::string name = "plain";
  WeightFormat format = WeightFormat::kPlain;
  std::int64_t group_size = 0;  ///< 0 for a whole row
  DType scale_dtype = DType::kBF16;
  std::int64_t block_rows = 1;
  bool zeros = false;
  bool act_order = false;
  bool global_scale = false;
};

const std::vector<Coding>& all_codings();
const Coding& coding_called(const std::string& name);

/// Whether the GPU takes a layer whose projections have these codings in turn: it needs gate and up in one format, and
/// groups of a multiple of 32 bar NVFP4's.
bool suits_gpu(const std::vector<Coding>& codings);

/// Replaces a plain projection's weights by random codes and scales whose values are about as large.
void encode_randomly(Tensors& tensors, Projection& projection, const Coding& coding);
/// Each of the layer's projections, which take the codings in turn.
void encode_randomly(Tensors& tensors, LayerWeights& weights, const std::vector<Coding>& codings);

/// [E, out, in] f32, of a projection on the host.
TensorView dequantized(Tensors& tensors, const Projection& projection);

}  // namespace moiety::test
