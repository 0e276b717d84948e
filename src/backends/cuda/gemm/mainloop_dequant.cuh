// The K loop over quantised weights: each thread decodes its own operands, and the multiply takes them from registers.
// With few tokens its instructions are as much a limit as memory, so the format is chosen outside it.
#pragma once

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/gemm/mainloop.cuh"

namespace moiety::cuda {

/// Most tiles of a decode step have at most eight rows. A group is then bound by latency, and mma.sync has less of it
/// than wgmma. Their results are the same, bit for bit.
template <class Shape, DType Type>
struct EightRowBatches {
  __device__ __forceinline__ static void begin_step() {}

  __device__ __forceinline__ static void multiply_batch(const SliceFragments (&fragments)[2], std::uint32_t tokens,
                                                        const QuantizedSteps& steps, Sums<Shape>& sums) {
    uint4 b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      b[i] = ptx::load_matrices(tokens - i / 2 * steps.token_pitch +
                                swizzled(lane_index() % 8, i % 2 * 4 + lane_index() / 8));
    }
    // This changes no bit. Without it ptxas moves each load down to its use, and the warp waits for one after another.
    b[0].x |= b[1].x & b[2].x & b[3].x & fragments[1][0][0] & steps.token_pitch & 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::mma<Type>(sums.values[0], ptx::as_operand(fragments[i / 2][i % 2 * 2]), {b[i].x, b[i].y});
      ptx::mma<Type>(sums.values[0], ptx::as_operand(fragments[i / 2][i % 2 * 2 + 1]), {b[i].z, b[i].w});
    }
  }
};

/// A batch is some slices of one block, or one slice of each block.
template <class Shape, class Batches, class Decoder>
__device__ __forceinline__ void run_batches(const Records& records, const QuantizedSteps& steps, Stages<Shape>& stages,
                                            Sums<Shape>& sums) {
  const Decoder decoder(records, steps.warp);
  const int record_bytes = Decoder::record_bytes(records);
  const int block_bytes = steps.run.step_slices * record_bytes;
  const int group_offset = steps.warp / 4 * Shape::kBlocks * block_bytes;
  // With two orders, an even slice of tokens is in the first matrix's and an odd one in the second's.
  std::uint32_t rows_kept = records.two_orders ? 0x0000FFFF : ~0U;
  const std::uint32_t other_order = records.two_orders ? ~0U : 0;
  stages.consume(
      steps.run, [&](int slices) __attribute__((always_inline)) {
        Batches::begin_step();
        const std::uint8_t* record = stages.records() + group_offset;
        std::uint32_t tokens = stages.tokens(0, steps.token_pitch);
        for_each_slice<Shape::kBatchSlices>(
            slices, [&](int /*slice*/) __attribute__((always_inline)) {
              SliceFragments fragments[Shape::kBatchRecords];
#pragma unroll
              for (int i = 0; i < Shape::kBatchSlices; ++i, record += record_bytes, rows_kept ^= other_order) {
#pragma unroll
                for (int block = 0; block < Shape::kBlocks; ++block) {
                  decoder.decode(record + block * block_bytes, rows_kept, fragments[i + block]);
                }
              }
              Batches::multiply_batch(fragments, tokens, steps, sums);
              tokens -= Shape::kBatchSlices * steps.token_pitch;
            });
      });
}

/// Leaves the base product in `sums`, with all of the weights' scales applied.
template <class Shape, DType Type, class Steps>
__device__ __forceinline__ void run_decoded_steps(const Records& records, int expert, const QuantizedSteps& steps,
                                                  Stages<Shape>& stages, Sums<Shape>& sums) {
  const float2 scales = reinterpret_cast<const float2*>(records.matrix_scales)[expert];
  sums.clear();
  with_codes(
      records.codes, [&](auto codes) __attribute__((always_inline)) {
        using Codec = Decoder<Type, codes.value>;
        if constexpr (Shape::kBatchSlices == 2) {
          if (steps.rows <= 8)
            return run_batches<Shape, EightRowBatches<Shape, Type>, Codec>(records, steps, stages, sums);
        }
        run_batches<Shape, Steps, Codec>(records, steps, stages, sums);
      });
#pragma unroll
  for (auto& block : sums.values) {
#pragma unroll
    for (int i = 0; i < Shape::kTileRows / 2; ++i) block[i] *= i / 2 % 2 == 0 ? scales.x : scales.y;
  }
}

}  // namespace moiety::cuda
