// The suite `linear`: dense products with an adapter for each token, against the same products with none.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bench/suites.hpp"

namespace moiety::bench {

struct DenseShape {
  std::string name;
  std::int64_t in = 0;
  std::vector<std::int64_t> outs;
};

/// A name is a model's, for all of its attention's products; one such product's; or sizes such as "2048x4096+512".
/// No names stand for every model.
std::vector<DenseShape> dense_shapes(const std::vector<std::string>& names);

void measure_linear(const Machine& machine, const DenseShape& shape, const WeightKind& kind, TokenCounts token_counts,
                    Results& results);

}  // namespace moiety::bench
