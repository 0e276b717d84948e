#include "backends/cpu/backward/worker.hpp"

#include "core/weight_reader.hpp"

namespace moiety::cpu {

BlockSums* Worker::start(int tokens, Columns columns) const {
  for (int token = 0; token < tokens; ++token) std::fill_n(sums_[token].panels, columns.panels(), Sums{});
  return sums_;
}

// stage(row of the matrix, row of the block, block) stages one panel. `source` says where the columns lie in memory,
// and each of its rows holds `rows_in_each` of the matrix's.
template <class Stage>
void Worker::multiply(std::int64_t rows, Columns columns, const Inputs& inputs, BlockSums* sums, const ByteRows& source,
                      int rows_in_each, const Stage& stage) const {
  const std::byte* operands[kBlockTokens];
  for (std::int64_t first = 0; first < rows; first += kStagedRows) {
    const Staged block{staged_, static_cast<int>(std::min<std::int64_t>(kStagedRows, rows - first)), columns.count};
    for (int row = 0; row < block.rows; row += kPanelWidth) stage(first + row, row, block);
    for (int token = 0; token < inputs.tokens; ++token)
      operands[token] = inputs.operands[token] + first * operand_size_;
    // After the last block, this worker as a rule starts on the next columns.
    const std::int64_t next_row = first + kStagedRows < rows ? first + kStagedRows : 0;
    ByteRows next = source;
    next.offset += next_row > 0 ? next_row / rows_in_each * source.pitch : source.bytes;
    next.count = static_cast<int>(std::min<std::int64_t>(kStagedRows, rows - next_row)) / rows_in_each;
    kernels_.multiply(block, {operands, inputs.tokens}, sums, next);
  }
}

void Worker::add(const Matrix& matrix, DType dtype, Columns columns, const Inputs& inputs, BlockSums* sums) const {
  const auto size = static_cast<int>(size_of(dtype));
  const ByteRows source{matrix.data, columns.first * size, matrix.row_bytes, columns.count * size};
  multiply(matrix.rows, columns, inputs, sums, source, 1, [&](std::int64_t first, int row, const Staged& block) {
    const std::byte* rows[kPanelWidth];
    for (int i = 0; i < panel_width(first, matrix.rows); ++i) {
      rows[i] = matrix.data + (first + i) * matrix.row_bytes + source.offset;
    }
    kernels_.stage(dtype, rows, row, block);
  });
}

void Worker::add(const BaseWeights& weights, int expert, Columns columns, const Inputs& inputs, BlockSums* sums) const {
  if (weights.quantized != nullptr) return add_quantized(weights, expert, columns, inputs, sums);
  if (!weights.plain.defined()) return;
  if (!has_contiguous_rows(weights.plain)) return add_strided(weights.plain.select(0, expert), columns, inputs, sums);
  add(matrix_of(weights.plain, expert), weights.plain.dtype, columns, inputs, sums);
}

void Worker::add(const Inputs& rows, Columns columns, const Inputs& inputs, BlockSums* sums) const {
  const DType dtype = operand_size_ == sizeof(float) ? DType::kF32 : DType::kBF16;
  const std::int64_t offset = columns.first * operand_size_;
  const auto start_of = [&](std::int64_t row) { return rows.operands[row] + offset; };
  // The rows lie far apart, where the processor does not foresee them, so each panel asks for the next.
  const auto fetch_panel = [&](std::int64_t first) __attribute__((always_inline)) {
    for (int i = 0; i < panel_width(first, rows.tokens); ++i) {
      prefetch_bytes(start_of(first + i), std::int64_t{columns.count} * operand_size_);
    }
  };
  fetch_panel(0);
  multiply(rows.tokens, columns, inputs, sums, {}, 1, [&](std::int64_t first, int row, const Staged& block) {
    fetch_panel(first + kPanelWidth);
    const std::byte* starts[kPanelWidth];
    for (int i = 0; i < panel_width(first, rows.tokens); ++i) starts[i] = start_of(first + i);
    kernels_.stage(dtype, starts, row, block);
  });
}

void Worker::add_quantized(const BaseWeights& weights, int expert, Columns columns, const Inputs& inputs,
                           BlockSums* sums) const {
  QuantizedPanel panel = weights.quantized->panel(expert, 0);
  const Panel top = panel.codes;
  const int together = panel.packed ? kPanelWidth : 1;
  const ByteRows source{top.data, together * stored_columns(panel.format, columns.first), together * top.row_bytes,
                        static_cast<int>(together * stored_columns(panel.format, columns.count))};
  const auto stage = [&](std::int64_t first, int row, const Staged& block) {
    panel.first_row = first;
    panel.codes.data = top.data + first * top.row_bytes;
    panel.codes.rows = panel_width(first, weights.outputs);
    kernels_.stage_quantized(panel, columns.first, row, block);
  };
  multiply(weights.outputs, columns, inputs, sums, source, together, stage);
}

void Worker::add_strided(const TensorView& matrix, Columns columns, const Inputs& inputs, BlockSums* sums) const {
  multiply(matrix.shape[0], columns, inputs, sums, {}, 1, [&](std::int64_t first, int row, const Staged& block) {
    Sums widened[kPanelWidth][kStagedRowBytes / sizeof(Sums)];
    const std::byte* rows[kPanelWidth];
    for (int i = 0; i < panel_width(first, matrix.shape[0]); ++i) {
      for (int panel = 0; panel < columns.panels(); ++panel) {
        widened[i][panel] = Row(matrix, first + i).read(columns.of_panel(panel));
      }
      rows[i] = reinterpret_cast<const std::byte*>(widened[i]);
    }
    kernels_.stage(DType::kF32, rows, row, block);
  });
}

}  // namespace moiety::cpu
