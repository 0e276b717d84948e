// Round-to-nearest quantisation.
#pragma once

#include "formats/quantized/assemble.hpp"

namespace moiety::formats {

void check_quantize_options(const QuantizeOptions& options);

/// `experts` are plain [out, in] matrices of one shape, on any device. `name` is for messages.
Projection round_to_nearest(std::string_view name, std::span<const TensorView> experts, const QuantizeOptions& options,
                            const Destination& to);

}  // namespace moiety::formats
