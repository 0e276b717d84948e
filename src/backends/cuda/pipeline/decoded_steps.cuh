// The K loop over quantised weights: each thread decodes its own operands, and the multiply takes them from registers.
// With few tokens its instructions are as much a limit as memory, so the format is chosen outside it.
#pragma once

#include "backends/cuda/packed/decode.cuh"
#include "backends/cuda/pipeline/stages.cuh"
#include "backends/cuda/pipeline/sums.cuh"

namespace moiety::cuda {

/// Steps whose weights are records, as one warp sees them.
struct RecordSteps {
  Run run;
  int token_pitch;
  int rows;
  int warp;
};

/// A batch is some slices of one block, or one slice of each block.
template <class Shape, class Batches, class Decoder>
__device__ __forceinline__ void run_batches(const Records& records, const RecordSteps& steps, Stages<Shape>& stages,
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
__device__ __forceinline__ void run_decoded_steps(const Records& records, int expert, const RecordSteps& steps,
                                                  Stages<Shape>& stages, Sums<Shape>& sums) {
  const float2 scales = reinterpret_cast<const float2*>(records.matrix_scales)[expert];
  sums.clear();
  with_codes(
      records.codes, [&](auto codes) __attribute__((always_inline)) {
        Steps::with_batches_for(
            steps.rows, [&]<class Batches>(Batches) __attribute__((always_inline)) {
              run_batches<Shape, Batches, Decoder<Type, codes.value>>(records, steps, stages, sums);
            });
      });
#pragma unroll
  for (auto& block : sums.values) {
#pragma unroll
    for (int i = 0; i < Shape::kTileRows / 2; ++i) block[i] *= i / 2 % 2 == 0 ? scales.x : scales.y;
  }
}

}  // namespace moiety::cuda
