// Round-to-nearest quantisation.
#pragma once

#include "formats/model/quantized/assemble.hpp"
#include "formats/model/window.hpp"

namespace moiety::formats {

/// The format's own, where the options leave it open.
std::int64_t group_size_of(const QuantizeOptions& options);
void check_quantize_options(const QuantizeOptions& options);

/// `experts` are plain [out, in] matrices of one shape, in a file or on any device. `name` is for messages. The window
/// must be a range. It gets the same values as if the whole matrix were rounded, so slices agree with the whole layer.
Projection round_to_nearest(std::string_view name, std::span<const StoredView> experts, const Window& window,
                            const QuantizeOptions& options, const Destination& to);

}  // namespace moiety::formats
