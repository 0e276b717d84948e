// Products with transposed matrices, a block of columns at a time, and the threads that compute them.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "backends/cpu/weights.hpp"
#include "core/threads.hpp"

namespace moiety::cpu {

/// The most tokens of one product, which share the cost of staging its matrix.
inline constexpr int kBlockTokens = 256;

/// Into the second cache. GCC drops a call whose only effect is a prefetch, unless it is inlined.
[[gnu::always_inline]] inline void prefetch_bytes(const void* from, std::int64_t bytes) {
  for (std::int64_t byte = 0; byte < bytes; byte += kCacheLine) {
    __builtin_prefetch(static_cast<const std::byte*>(from) + byte, 0, 2);
  }
}

/// One frozen matrix of every expert. Neither `plain` nor `quantized` is given for an adapter's update alone.
struct BaseWeights {
  std::int64_t inputs = 0;
  std::int64_t outputs = 0;
  TensorView plain;  ///< [E, out, in]. Its rows are contiguous, unless the operands are f32
  const QuantizedWeights* quantized = nullptr;

  bool defined() const { return outputs > 0; }
  bool reorders() const { return quantized != nullptr && quantized->reorders(); }
};

/// Those of one block.
struct Columns {
  std::int64_t first;
  int count;

  int panels() const { return static_cast<int>(ceil_div(count, kPanelWidth)); }
  /// The first column of one of them.
  std::int64_t of_panel(int panel) const { return first + std::int64_t{panel} * kPanelWidth; }
};

/// One thread's kernels and memory.
class Worker {
 public:
  Worker(const TransposedMultiplier& kernels, int operand_size, std::byte* staged, BlockSums* sums)
      : kernels_(kernels), operand_size_(operand_size), staged_(staged), sums_(sums) {}

  /// Returns the sums of so many tokens, which are zeros.
  BlockSums* start(int tokens, Columns columns) const;
  /// sums[t] += those columns of matrix^T operands[t]
  void add(const Matrix& matrix, DType dtype, Columns columns, const Inputs& inputs, BlockSums* sums) const;
  /// If the weights reorder their inputs, the columns are in that order.
  void add(const BaseWeights& weights, int expert, Columns columns, const Inputs& inputs, BlockSums* sums) const;
  /// The same for a matrix whose rows are up to kStagedRows other operands.
  void add(const Inputs& rows, Columns columns, const Inputs& inputs, BlockSums* sums) const;

 private:
  template <class Stage>
  void multiply(std::int64_t rows, Columns columns, const Inputs& inputs, BlockSums* sums, const ByteRows& source,
                int rows_in_each, const Stage& stage) const;
  void add_quantized(const BaseWeights& weights, int expert, Columns columns, const Inputs& inputs,
                     BlockSums* sums) const;
  void add_strided(const TensorView& matrix, Columns columns, const Inputs& inputs, BlockSums* sums) const;

  const TransposedMultiplier& kernels_;
  int operand_size_;
  std::byte* staged_;
  BlockSums* sums_;
};

/// A `Worker` for each thread.
class Workers {
 public:
  /// Only takes their memory from `arena`, for products of up to `tokens` tokens, or of kPanelWidth.
  Workers(Arena& arena, const BackwardKernels& kernels, int operand_size, int threads, std::int64_t tokens)
      : kernels_(operand_size == sizeof(float) ? kernels.f32 : kernels.bf16),
        operand_size_(operand_size),
        threads_(threads),
        tokens_(std::clamp<std::int64_t>(tokens, kPanelWidth, kBlockTokens)),
        staged_(arena.take<std::byte>(std::int64_t{threads} * kStagedBytes)),
        sums_(arena.take<BlockSums>(threads * tokens_)) {}

  /// How many a matrix of so many columns has.
  std::int64_t blocks(std::int64_t columns) const { return ceil_div(columns, block_width()); }
  Columns block(std::int64_t index, std::int64_t columns) const {
    const std::int64_t first = index * block_width();
    return {first, static_cast<int>(std::min(block_width(), columns - first))};
  }

  /// Calls work(worker, task) for each task. If there are plenty, a worker takes up to `run` consecutive ones.
  template <class Work>
  void for_each(std::int64_t tasks, std::int64_t run, const Work& work) const {
    constexpr std::int64_t kTurns = 8;  // for each thread, so that none waits long for the last
    const std::int64_t share = std::clamp<std::int64_t>(tasks / (threads_ * kTurns), 1, run);
    std::atomic<std::int64_t> next = 0;
    parallel_for(threads_, std::min<std::int64_t>(threads_, tasks), [&](std::int64_t index) {
      const Worker worker(kernels_, operand_size_, staged_ + index * kStagedBytes, sums_ + index * tokens_);
      for (std::int64_t first = 0; (first = next.fetch_add(share, std::memory_order_relaxed)) < tasks;) {
        for (std::int64_t task = first; task < std::min(first + share, tasks); ++task) work(worker, task);
      }
    });
  }

 private:
  std::int64_t block_width() const { return kStagedRowBytes / operand_size_; }

  const TransposedMultiplier& kernels_;
  int operand_size_;
  int threads_;
  std::int64_t tokens_;
  std::byte* staged_;
  BlockSums* sums_;
};

}  // namespace moiety::cpu
