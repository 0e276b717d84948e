// Round-to-nearest quantisation.
#pragma once

#include "formats/model/quantized/assemble.hpp"
#include "formats/model/window.hpp"

namespace moiety::formats {

void check_quantize_options(const QuantizeOptions& options);

/// `experts` are plain [out, in] matrices of one shape, in a file or on any device. `name` is for messages. The window,
/// which is a range, gets the values that it has when the whole is rounded.
Projection round_to_nearest(std::string_view name, std::span<const StoredView> experts, const Window& window,
                            const QuantizeOptions& options, const Destination& to);

}  // namespace moiety::formats
