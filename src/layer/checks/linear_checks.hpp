// Checks of a `Linear`: of what it is made from, and of one call.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "moiety/linear.hpp"

namespace moiety {

/// The given names once they are checked, or else "outputs[0]" and so on.
std::vector<std::string> names_of_outputs(std::size_t outputs, std::vector<std::string> given);

void check_linear_options(const Options& options);
void check_linear_shape(const LinearShape& shape, std::span<const std::string> names);
/// Returns their shape.
LinearShape check_linear_weights(std::span<const Projection> weights, std::span<const std::string> names);
/// It allocates only to throw.
void check_linear_batch(const LinearBatch& batch, const LinearShape& shape, std::span<const std::string> names);
/// All but the adapters' gradients. The batch's outputs are not read.
void check_linear_gradients(const LinearBatch& batch, const LinearGradients& gradients, const LinearShape& shape,
                            std::span<const std::string> names);

}  // namespace moiety
