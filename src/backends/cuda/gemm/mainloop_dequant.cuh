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
struct EightTokenMma {
  __device__ __forceinline__ static void begin_stage() {}

  __device__ __forceinline__ static void multiply_fragments(const WeightFragments (&fragments)[2], std::uint32_t tokens,
                                                            const QuantizedMainloopArgs& args,
                                                            Accumulators<Shape>& acc) {
    uint4 b[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      b[i] = arch::load_matrices(tokens - i / 2 * args.token_pitch +
                                 swizzled(lane_index() % 8, i % 2 * 4 + lane_index() / 8));
    }
    // This changes no bit. Without it ptxas moves each load down to its use, and the warp waits for one after another.
    b[0].x |= b[1].x & b[2].x & b[3].x & fragments[1][0][0] & args.token_pitch & 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      arch::mma<Type>(acc.values[0], arch::as_operand(fragments[i / 2][i % 2 * 2]), {b[i].x, b[i].y});
      arch::mma<Type>(acc.values[0], arch::as_operand(fragments[i / 2][i % 2 * 2 + 1]), {b[i].z, b[i].w});
    }
  }
};

/// A batch is some slices of one block, or one slice of each block.
template <class Shape, class Mma, class Dequantizer>
__device__ __forceinline__ void dequantize_and_multiply(const PackedTiles& packed, const QuantizedMainloopArgs& args,
                                                        Pipeline<Shape>& pipeline, Accumulators<Shape>& acc) {
  const Dequantizer dequantizer(packed, args.warp);
  const int packed_bytes = Dequantizer::packed_bytes(packed);
  const int m_tile_bytes = args.range.stage_k_tiles * packed_bytes;
  const int warpgroup_offset = args.warp / 4 * Shape::kMTiles * m_tile_bytes;
  // With two orders, an even slice of tokens is in the first matrix's and an odd one in the second's.
  std::uint32_t rows_kept = packed.two_orders ? 0x0000FFFF : ~0U;
  const std::uint32_t other_order = packed.two_orders ? ~0U : 0;
  pipeline.consume(
      args.range, [&](int k_tiles) __attribute__((always_inline)) {
        Mma::begin_stage();
        const std::uint8_t* packed_tile = pipeline.data() + warpgroup_offset;
        std::uint32_t tokens = pipeline.tokens(0, args.token_pitch);
        for_each_k_tile<Shape::kKTilesAtOnce>(
            k_tiles, [&](int /*k_tile*/) __attribute__((always_inline)) {
              WeightFragments fragments[Shape::kPackedTilesAtOnce];
#pragma unroll
              for (int i = 0; i < Shape::kKTilesAtOnce; ++i, packed_tile += packed_bytes, rows_kept ^= other_order) {
#pragma unroll
                for (int m_tile = 0; m_tile < Shape::kMTiles; ++m_tile) {
                  dequantizer.dequantize(packed_tile + m_tile * m_tile_bytes, rows_kept, fragments[i + m_tile]);
                }
              }
              Mma::multiply_fragments(fragments, tokens, args, acc);
              tokens -= Shape::kKTilesAtOnce * args.token_pitch;
            });
      });
}

/// Leaves the base product in `acc`, with all of the weights' scales applied.
template <class Shape, DType Type, class Mainloop>
__device__ __forceinline__ void run_dequant_mainloop(const PackedTiles& packed, int expert,
                                                     const QuantizedMainloopArgs& args, Pipeline<Shape>& pipeline,
                                                     Accumulators<Shape>& acc) {
  const float2 scales = reinterpret_cast<const float2*>(packed.matrix_scales)[expert];
  acc.clear();
  with_codes(
      packed.codes, [&](auto codes) __attribute__((always_inline)) {
        using Format = Dequantizer<Type, codes.value>;
        if constexpr (Shape::kKTilesAtOnce == 2) {
          if (args.rows <= 8)
            return dequantize_and_multiply<Shape, EightTokenMma<Shape, Type>, Format>(packed, args, pipeline, acc);
        }
        dequantize_and_multiply<Shape, Mainloop, Format>(packed, args, pipeline, acc);
      });
#pragma unroll
  for (auto& m_tile : acc.values) {
#pragma unroll
    for (int i = 0; i < Shape::kTileRows / 2; ++i) m_tile[i] *= i / 2 % 2 == 0 ? scales.x : scales.y;
  }
}

}  // namespace moiety::cuda
