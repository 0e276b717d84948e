// From each checkpoint's packing to the canonical one.
#pragma once

#include "formats/model/layer_spec.hpp"
#include "formats/model/quantized/assemble.hpp"

namespace moiety::formats {

/// The form of a window. Where it cuts groups or blocks, they become smaller ones that repeat the same scales. Listed
/// columns must be a range of the matrix's `sorted_inputs`.
MatrixForm form_of(const MatrixForm& whole, const Window& window);

/// Reads only the window.
void unpack_window(const StoredMatrix& matrix, const Window& window, const ExpertSlots& to);

/// The experts all have the same form, and their windows too.
Projection unpack(std::span<const StoredMatrix> experts, std::span<const Window> windows, const Destination& to);

/// Each expert's inputs sorted by group, or nothing if they are all sorted already.
ChannelOrders sorted_inputs(std::span<const StoredMatrix> experts);

/// One matrix, on the host, for activations of `dtype`.
Projection unpack_whole(const StoredMatrix& matrix, DType dtype, std::vector<Tensor>& storage);

/// The values of one matrix, as [out, in] f32 on the host: for one that is not kept quantised, such as a router.
Tensor dequantize(const Projection& matrix, int threads);
Tensor dequantize(const StoredMatrix& matrix);

}  // namespace moiety::formats
