#include "backends/cuda/weights/packed_weights.hpp"

#include "backends/cuda/params/experts_params.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/weights/act_order.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

bool groups_align_to(const Projection& projection, int inputs) {
  const Quantization& quantization = projection.quantization;
  return quantization.group_size % inputs == 0 || quantization.group_size >= quantization.in;
}

Codes codes_of(const Projection& projection) {
  switch (projection.quantization.format) {
    case WeightFormat::kInt4:
      return Codes::kInt4;
    case WeightFormat::kInt8:
      return Codes::kInt8;
    case WeightFormat::kFp8:
      return Codes::kFp8;
    case WeightFormat::kFp4:
      return projection.quantization.scales.dtype == DType::kF8E4M3 ? Codes::kNvFp4 : Codes::kFp4;
    default:
      return Codes::kNone;
  }
}

}  // namespace

std::optional<std::string> PackedWeights::why_not(const Projection& gate, const Projection& other,
                                                  bool fp8_activations) {
  if (gate.weight.defined() && codes_of(gate) != codes_of(other)) {
    return text("it needs gate and up in one format, and they are {} and {}{}", name_of(gate.quantization.format),
                name_of(other.quantization.format),
                gate.quantization.format == other.quantization.format ? " with different types of scale" : "");
  }
  for (const Projection* projection : {&gate, &other}) {
    if (!projection->quantized()) continue;
    const Quantization& quantization = projection->quantization;
    if (quantization.group_index.defined() && quantization.in > kMaxOrderedDepth) {
      return text("it takes act-order rows of up to {} inputs, not {}", kMaxOrderedDepth, quantization.in);
    }
    if (codes_of(*projection) != Codes::kNvFp4 && !groups_align_to(*projection, 32)) {
      return text("it needs {} weights in groups of a multiple of 32 inputs, not {}", name_of(quantization.format),
                  quantization.group_size);
    }
    if (fp8_activations && quantization.format != WeightFormat::kFp8) {
      return text("fp8_activations need all quantised weights in fp8, and some are {}", name_of(quantization.format));
    }
    if (fp8_activations && !groups_align_to(*projection, 128)) {
      return text("fp8_activations need the weights in groups of a multiple of 128 inputs, not {}",
                  quantization.group_size);
    }
  }
  return std::nullopt;
}

PackedWeights::PackedWeights(const Projection& gate, const Projection& other)
    : matrices_{gate.weight.defined() ? gate : other, other}, has_source_(true) {
  const bool paired = gate.weight.defined();
  const Projection& first = matrices_[0];
  // The caller may have written the weights on any stream, and may run on any.
  check(cudaDeviceSynchronize(), "wait for the weights");
  Records records{.codes = codes_of(other),
                  .blocks = static_cast<int>(ceil_div(other.out() * (paired ? 2 : 1), kRecordRows)),
                  .slices = static_cast<int>(round_up(ceil_div(other.in(), kSliceDepth), 2)),
                  .has_zeros = first.quantization.zeros.defined() || other.quantization.zeros.defined()};
  // NVFP4's four scales of one byte take the room of two.
  const bool one_group =
      records.codes != Codes::kNvFp4 && groups_align_to(first, kSliceDepth) && groups_align_to(other, kSliceDepth);
  records.groups = one_group ? 1 : 2;
  records.bytes = records.zeros_offset(records.has_zeros ? records.groups : 0);

  const Device device = other.weight.device;
  data_ = Tensor(DType::kU8, device, {other.experts(), records.blocks, records.slices, records.bytes});
  matrix_scales_ = Tensor(DType::kF32, device, {other.experts(), 2});
  exponents_ = Tensor(DType::kI32, device, {other.experts(), 2});
  records.data = static_cast<std::uint8_t*>(data_.view().data);
  records.matrix_scales = static_cast<float*>(matrix_scales_.view().data);
  if (first.quantization.group_index.defined() || other.quantization.group_index.defined()) {
    const int depth = records.slices * kSliceDepth;
    records.two_orders = paired && sorted_columns(first, depth, {}) != sorted_columns(other, depth, {});
    order_ = Tensor(DType::kU8, device, {other.experts() * records.walked_slices() * kSliceDepth * 2});
    records.order = static_cast<std::uint16_t*>(order_.view().data);
    if (!paired) {
      positions_ = Tensor(DType::kU8, device, {other.experts() * round_up(other.in(), 8) * 2});
      records.positions = static_cast<std::uint16_t*>(positions_.view().data);
    }
  }
  if (records.codes == Codes::kInt4 && one_group && !records.has_zeros && !records.two_orders) {
    records.codes = Codes::kCentredInt4;
  }
  packing_ = {.matrices = {WeightReader(first), WeightReader(other)},
              .paired = paired,
              .experts = static_cast<int>(other.experts()),
              .features = static_cast<int>(other.out()),
              .depth = static_cast<int>(other.in()),
              .dtype = other.dtype(),
              .records = records,
              .exponents = static_cast<int*>(exponents_.view().data)};
  repack({});
  synchronize(device);
}

std::vector<std::uint16_t> PackedWeights::current_order(Stream stream) const {
  const int depth = records().slices * kSliceDepth;
  std::vector<std::uint16_t> first = sorted_columns(matrices_[0], depth, stream);
  if (!packing_.paired) return first;
  const std::vector<std::uint16_t> second = sorted_columns(matrices_[1], depth, stream);
  if (records().two_orders) return slices_in_turn(first, second);
  if (first != second) {
    fail(ErrorCode::kUnsupported, "group_index: gate and up had one order when the layer was made, and now have two");
  }
  return first;
}

void PackedWeights::repack(Stream stream) const {
  if (!has_source_) return;
  if (records().order != nullptr) {
    const auto upload = [&](const Tensor& to, const std::vector<std::uint16_t>& values) {
      copy(to, TensorView::contiguous(values.data(), DType::kU8, {}, {to.view().shape[0]}), stream);
    };
    const std::vector<std::uint16_t> order = current_order(stream);
    upload(order_, order);
    if (records().positions != nullptr) {
      upload(positions_, positions_in(order, std::int64_t{records().slices} * kSliceDepth, packing_.depth));
    }
  }
  launch_pack(packing_, stream);
}

}  // namespace moiety::cuda
