// The experts in plain code that shares nothing with a back end, for the checks.
#pragma once

#include <vector>

#include "bench/workload.hpp"

namespace moiety::bench {

using Values = std::vector<float>;

/// values + scale * term
Values plus(Values values, float scale, const Values& term);
double norm(const Values& values);

/// The error's norm over the expected result's that a back end is allowed.
double tolerance(const WeightKind& kind);

/// scale * B A x
Values plain_update(const Machine& machine, const Lora& lora, int expert, const Values& x);
/// Of gate, up or down, with the model's adapter of that number, or none for -1.
Values plain_product(const Model& model, Target target, int expert, int adapter, const Values& x);
/// One expert's, without its routing weight.
Values plain_output(const Model& model, int expert, int adapter, const Values& input);

}  // namespace moiety::bench
