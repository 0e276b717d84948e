#include "formats/quantized/unpack.hpp"

#include <algorithm>
#include <array>

#include "core/groups.hpp"
#include "core/weight_reader.hpp"

namespace moiety::formats {
namespace {

// The field of an AWQ word that holds each of its eight outputs.
constexpr std::array<int, 8> kAwqFields{0, 4, 1, 5, 2, 6, 3, 7};

// The words of an i32 matrix, transposed and aligned.
class TransposedWords {
 public:
  explicit TransposedWords(const TensorView& stored) : words_(DType::kI32, {}, {stored.shape[1], stored.shape[0]}) {
    copy(words_, stored.transpose(0, 1));
  }

  const std::uint32_t* row(std::int64_t index) const {
    return static_cast<const std::uint32_t*>(words_.view().data) + index * words_.view().shape[1];
  }
  TensorView bytes() const {
    const TensorView& view = words_;
    return TensorView::contiguous(view.data, DType::kU8, {}, {view.shape[0], 4 * view.shape[1]});
  }

 private:
  Tensor words_;
};

std::int64_t stored_row(const StoredMatrix& matrix, std::int64_t row) {
  return matrix.first_row + row * matrix.row_step;
}

void copy_rows(const StoredMatrix& matrix, const TensorView& rows, const TensorView& to) {
  copy(to, rows.slice(0, matrix.first_row, to.shape[0], matrix.row_step).slice(1, 0, to.shape[1]));
}

void unpack_awq_codes(const StoredMatrix& matrix, const TensorView& to) {
  const TransposedWords words(matrix.codes);
  const std::int64_t in = matrix.form.in;
  for (std::int64_t row = 0; row < matrix.form.out; ++row) {
    const std::uint32_t* from = words.row(stored_row(matrix, row) / 8);
    const int shift = 4 * kAwqFields[stored_row(matrix, row) % 8];
    std::uint8_t* bytes = static_cast<std::uint8_t*>(to.data) + row * to.shape[1];
    for (std::int64_t i = 0; i < in / 2; ++i)
      bytes[i] = (from[2 * i] >> shift & 15) | (from[2 * i + 1] >> shift & 15) << 4;
    if (in % 2 != 0) bytes[in / 2] = from[in - 1] >> shift & 15;
  }
}

void unpack_codes(const StoredMatrix& matrix, const TensorView& to) {
  if (matrix.packing == Packing::kAwq) return unpack_awq_codes(matrix, to);
  // Little-endian words of one output's codes are that row's bytes.
  if (matrix.packing == Packing::kGptq) return copy_rows(matrix, TransposedWords(matrix.codes).bytes(), to);
  copy_rows(matrix, matrix.codes, to);
}

void unpack_zeros(const StoredMatrix& matrix, const TensorView& to) {
  const TransposedWords words(matrix.zeros);
  const int bits = is_four_bit(matrix.form.format) ? 4 : 8;
  const std::uint32_t greatest = (1U << bits) - 1;
  const std::uint32_t ones = matrix.zero_rule == ZeroRule::kAsTheyAre ? 0 : ~0U / greatest;
  auto* zeros = static_cast<std::uint8_t*>(to.data);
  bool lost = false;
  for (std::int64_t row = 0; row < matrix.form.out; ++row) {
    const std::uint32_t* from = words.row(stored_row(matrix, row) / (32 / bits));
    const std::int64_t place = stored_row(matrix, row) % (32 / bits);
    const std::int64_t shift = bits * (matrix.packing == Packing::kAwq ? kAwqFields[place] : place);
    for (std::int64_t group = 0; group < to.shape[1]; ++group) {
      lost |= (from[group] >> shift & greatest) == greatest;
      *zeros++ = (from[group] + ones) >> shift & greatest;
    }
  }
  if (lost && matrix.zero_rule == ZeroRule::kFieldsLessOne) {
    unsupported(*matrix.source->file,
                "tensor {} has a zero point of 0, which checkpoint_format 'gptq' loses unless meta.quantizer names "
                "gptqmodel 0.9.0 or later",
                in_quotes(matrix.source->name));
  }
}

void unpack_order(const StoredMatrix& matrix, const TensorView& to) {
  copy(to, matrix.group_index);
  if (const auto reason = why_not_an_order(to, matrix.form.group_size)) {
    bad_file(*matrix.source->file, "the g_idx of tensor {} is no order of groups of {}: {}",
             in_quotes(matrix.source->name), matrix.form.group_size, *reason);
  }
}

}  // namespace

Projection unpack(std::span<const StoredMatrix> experts, const Destination& to) {
  Extras extras;
  for (const StoredMatrix& matrix : experts) {
    extras.zeros |= matrix.zeros.defined();
    extras.group_index |= matrix.group_index.defined();
    extras.global_scale |= matrix.global_scale.has_value();
  }
  return assemble(experts.front().form, std::ssize(experts), extras, to,
                  [&](std::int64_t expert, const ExpertSlots& slots) {
                    const StoredMatrix& matrix = experts[expert];
                    unpack_codes(matrix, slots.codes);
                    copy(slots.scales, matrix.scales);
                    if (matrix.zeros.defined()) unpack_zeros(matrix, slots.zeros);
                    if (matrix.group_index.defined()) unpack_order(matrix, slots.group_index);
                    *slots.global_scale = matrix.global_scale.value_or(1);
                  });
}

Tensor dequantize(const StoredMatrix& matrix) {
  std::vector<Tensor> storage;
  const WeightReader reader(unpack({&matrix, 1}, {.dtype = DType::kF32, .threads = 1, .storage = storage}));
  Tensor values(DType::kF32, {}, {matrix.form.out, matrix.form.in});
  auto* to = static_cast<float*>(values.view().data);
  for (std::int64_t row = 0; row < matrix.form.out; ++row) {
    for (std::int64_t column = 0; column < matrix.form.in; ++column) *to++ = reader.value(0, row, column);
  }
  return values;
}

}  // namespace moiety::formats
