// The K loop over quantised weights: each thread decodes its own operands, and the multiply takes them from registers.
// With few tokens its instructions are as much a limit as memory, so the format is chosen outside it.
#pragma once

#include "backends/cuda/packed/decode.cuh"
#include "backends/cuda/pipeline/stages.cuh"
#include "backends/cuda/pipeline/sums.cuh"

namespace moiety::cuda {

/// A batch is two records: two slices of one block, or one slice of two.
template <class Shape, class Steps, class Decoder>
__device__ __forceinline__ void run_batches(const Records& records, int rows, int warp, Stages<Shape>& stages,
                                            Sums<Shape>& sums) {
  constexpr bool kOneBlock = Shape::kBlocks == 1;
  constexpr int kBatchSlices = kOneBlock ? 2 : 1;
  const Decoder decoder(records, warp);
  const int record_bytes = Decoder::record_bytes(records);
  const int block_bytes = (Shape::kStepSlices == 1 ? 1 : records.step_slices) * record_bytes;
  const int group_offset = warp / 4 * Shape::kBlocks * block_bytes;
  // With two orders, an even slice of tokens is in the first matrix's and an odd one in the second's.
  std::uint32_t rows_kept = records.two_orders ? 0x0000FFFF : ~0U;
  const std::uint32_t other_order = records.two_orders ? ~0U : 0;
  stages.consume(
      {records.walked_slices(), records.step_slices}, [&](int slices) __attribute__((always_inline)) {
        Steps::begin_step();
        const std::uint8_t* record = stages.records() + group_offset;
        std::uint32_t tokens = stages.tokens();
        for_each_slice<kBatchSlices>(
            slices, [&](int /*slice*/) __attribute__((always_inline)) {
              SliceFragments fragments[2];
              decoder.decode(record, rows_kept, fragments[0]);
              decoder.decode(record + (kOneBlock ? record_bytes : block_bytes),
                             kOneBlock ? rows_kept ^ other_order : rows_kept, fragments[1]);
              Steps::multiply_batch(fragments, tokens, rows, sums);
              if constexpr (!kOneBlock) rows_kept ^= other_order;
              record += kBatchSlices * record_bytes;
              tokens += kBatchSlices * Stages<Shape>::kTokenSliceBytes;
            });
      });
}

/// Leaves the base product in `sums`, with all of the weights' scales applied.
template <class Shape, DType Type, class Steps>
__device__ __forceinline__ void run_decoded_steps(const Records& records, int expert, int rows, int warp,
                                                  Stages<Shape>& stages, Sums<Shape>& sums) {
  const float2 scales = reinterpret_cast<const float2*>(records.matrix_scales)[expert];
  sums.clear();
  with_codes(
      records.codes, [&](auto codes) __attribute__((always_inline)) {
        run_batches<Shape, Steps, Decoder<Type, codes.value>>(records, rows, warp, stages, sums);
      });
#pragma unroll
  for (auto& block : sums.values) {
#pragma unroll
    for (int i = 0; i < Shape::kTileRows / 2; ++i) block[i] *= i / 2 % 2 == 0 ? scales.x : scales.y;
  }
}

}  // namespace moiety::cuda
