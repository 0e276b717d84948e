#include "backends/cuda/weights/packed_weights.hpp"

#include <tuple>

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

void check_unpacks_into(const Projection& target, const Projection& source) {
  const auto form = [](const Projection& projection) {
    const Quantization& quantization = projection.quantization;
    return std::tuple(projection.weight.shape, quantization.format, quantization.group_size, quantization.block_rows,
                      quantization.scales.dtype, quantization.zeros.defined());
  };
  if (form(target) != form(source)) fail(ErrorCode::kInvalidArgument, "these are not the weights that were packed");
  // Scales that were shared by rows, or multiplied by a global one, have been rounded.
  const Quantization& quantization = target.quantization;
  if (quantization.block_rows != 1 || (quantization.global_scale.defined() && codes_of(target) != Codes::kNvFp4)) {
    fail(ErrorCode::kUnsupported, "the scales of these weights cannot be unpacked exactly");
  }
  const TensorView& codes = target.weight;
  const auto address = reinterpret_cast<std::intptr_t>(codes.data);
  if (codes.strides[2] != 1 || (address | codes.shape[2] | codes.strides[0] | codes.strides[1]) % 4 != 0) {
    fail(ErrorCode::kUnsupported, "codes are unpacked only into rows of whole 32-bit words");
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
    if (quantization.group_index.defined() && quantization.in > kMaxActOrderK) {
      return text("it takes act-order rows of up to {} inputs, not {}", kMaxActOrderK, quantization.in);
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
  // The caller may have written the weights on any stream, so this waits for all. It may call the layer on any stream
  // too, so packing must be finished before this returns.
  check(cudaDeviceSynchronize(), "wait for the weights");
  PackedTiles packed{.codes = codes_of(other),
                     .m_tiles = static_cast<int>(ceil_div(other.out() * (paired ? 2 : 1), kPackedTileRows)),
                     .k_tiles = static_cast<int>(round_up(ceil_div(other.in(), kTileK), 2)),
                     .has_zeros = first.quantization.zeros.defined() || other.quantization.zeros.defined()};
  // NVFP4's four scales of one byte take the room of two.
  const bool one_group =
      packed.codes != Codes::kNvFp4 && groups_align_to(first, kTileK) && groups_align_to(other, kTileK);
  packed.groups = one_group ? 1 : 2;
  packed.bytes = packed.zeros_offset(packed.has_zeros ? packed.groups : 0);

  const Device device = other.weight.device;
  data_ = Tensor(DType::kU8, device, {other.experts(), packed.m_tiles, packed.k_tiles, packed.bytes});
  matrix_scales_ = Tensor(DType::kF32, device, {other.experts(), 2});
  exponents_ = Tensor(DType::kI32, device, {other.experts(), 2});
  packed.data = static_cast<std::uint8_t*>(data_.view().data);
  packed.matrix_scales = static_cast<float*>(matrix_scales_.view().data);
  if (first.quantization.group_index.defined() || other.quantization.group_index.defined()) {
    const int k = packed.k_tiles * kTileK;
    packed.two_orders = paired && sorted_columns(first, k, {}) != sorted_columns(other, k, {});
    order_ = Tensor(DType::kU8, device, {other.experts() * packed.walked_k_tiles() * kTileK * 2});
    packed.order = static_cast<std::uint16_t*>(order_.view().data);
    if (!paired) {
      positions_ = Tensor(DType::kU8, device, {other.experts() * round_up(other.in(), 8) * 2});
      packed.positions = static_cast<std::uint16_t*>(positions_.view().data);
    }
  }
  if (packed.codes == Codes::kInt4 && one_group && !packed.has_zeros && !packed.two_orders) {
    packed.codes = Codes::kCentredInt4;
  }
  packing_ = {.matrices = {WeightReader(first), WeightReader(other)},
              .paired = paired,
              .experts = static_cast<int>(other.experts()),
              .features = static_cast<int>(other.out()),
              .k = static_cast<int>(other.in()),
              .dtype = other.dtype(),
              .packed = packed,
              .exponents = static_cast<int*>(exponents_.view().data)};
  repack({});
  synchronize(device);
}

std::vector<std::uint16_t> PackedWeights::current_order(Stream stream) const {
  const int k = packed().k_tiles * kTileK;
  std::vector<std::uint16_t> first = sorted_columns(matrices_[0], k, stream);
  if (!packing_.paired) return first;
  const std::vector<std::uint16_t> second = sorted_columns(matrices_[1], k, stream);
  if (packed().two_orders) return k_tiles_in_turn(first, second);
  if (first != second) {
    fail(ErrorCode::kUnsupported, "group_index: gate and up had one order when the layer was made, and now have two");
  }
  return first;
}

void PackedWeights::repack(Stream stream) const {
  if (!has_source_) return;
  if (packed().order != nullptr) {
    const auto upload = [&](const Tensor& to, const std::vector<std::uint16_t>& values) {
      copy(to, TensorView::contiguous(values.data(), DType::kU8, {}, {to.view().shape[0]}), stream);
    };
    const std::vector<std::uint16_t> order = current_order(stream);
    upload(order_, order);
    if (packed().positions != nullptr) {
      upload(positions_, positions_in(order, std::int64_t{packed().k_tiles} * kTileK, packing_.k));
    }
  }
  launch_pack(packing_, stream);
}

std::vector<std::int64_t> PackedWeights::part_bytes() const {
  const PackedTiles& tiles = packed();
  if (tiles.data == nullptr) return {};
  std::vector<std::int64_t> bytes = {std::int64_t{tiles.m_tiles} * tiles.k_tiles * tiles.bytes, 2 * sizeof(float)};
  if (tiles.order != nullptr) bytes.push_back(std::int64_t{tiles.walked_k_tiles()} * kTileK * 2);
  if (tiles.positions != nullptr) bytes.push_back(round_up(packing_.k, 8) * 2);
  return bytes;
}

void PackedWeights::move_to(std::span<const TensorView> parts, bool fill, Stream stream) {
  PackedTiles& tiles = packing_.packed;
  std::size_t next = 0;
  const auto move = [&]<class T>(const T*& pointer) {
    if (pointer == nullptr) return;
    const TensorView& part = parts[next++];
    if (fill) {
      copy(part, TensorView::contiguous(pointer, DType::kU8, part.device, {part.shape[0], part.shape[1]}), stream);
    }
    pointer = static_cast<const T*>(part.data);
  };
  move(tiles.data);
  move(tiles.matrix_scales);
  move(tiles.order);
  move(tiles.positions);
  if (parts.empty()) return;
  synchronize(parts[0].device, stream);
  data_ = matrix_scales_ = exponents_ = order_ = positions_ = {};
  forget_source();
}

void PackedWeights::unpack(const Projection& gate, const Projection& other, Stream stream) const {
  if (packed().data == nullptr) return;
  Packing packing = packing_;
  for (int i = 0; i < 2; ++i) {
    const Projection& target = i == 0 && packing.paired ? gate : other;
    check_unpacks_into(target, matrices_[i]);
    packing.matrices[i] = WeightReader(target);
  }
  launch_unpack(packing, stream);
}

}  // namespace moiety::cuda
