// From each checkpoint's packing to the canonical one.
#pragma once

#include "formats/quantized/assemble.hpp"

namespace moiety::formats {

/// The experts all have the same form.
Projection unpack(std::span<const StoredMatrix> experts, const Destination& to);

/// Its values, as [out, in] f32 on the host: for a router, which is never kept quantised.
Tensor dequantize(const StoredMatrix& matrix);

}  // namespace moiety::formats
