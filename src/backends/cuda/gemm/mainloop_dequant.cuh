// The mainloop over packed weights: each thread dequantises its own operands, and the MMA takes them from registers.
// With few tokens, instruction issue limits it as much as memory does, so the switch on the format is outside the loop.
#pragma once

#include "backends/cuda/arch/mma.cuh"
#include "backends/cuda/gemm/dequantize.cuh"
#include "backends/cuda/gemm/mainloop.cuh"

namespace moiety::cuda {

/// In decode, most tiles have at most eight tokens. A warpgroup is then bound by latency, and mma.sync has less of it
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
    // This changes no bit, since the pitch is even. It makes the first MMA depend on all four loads. Without it ptxas
    // moves each load down to its use, and the warp waits for one after another.
    b[0].x |= b[1].x & b[2].x & b[3].x & fragments[1][0][0] & args.token_pitch & 1;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      arch::mma<Type>(acc.values[0], arch::as_operand(fragments[i / 2][i % 2 * 2]), {b[i].x, b[i].y});
      arch::mma<Type>(acc.values[0], arch::as_operand(fragments[i / 2][i % 2 * 2 + 1]), {b[i].z, b[i].w});
    }
  }
};

/// Each `Mma::multiply_fragments` takes a few k-tiles of one m-tile, or one k-tile of each m-tile.
template <class Shape, class Mma, class Dequantizer>
__device__ __forceinline__ void dequantize_and_multiply(const PackedTiles& packed, const QuantizedMainloopArgs& args,
                                                        Pipeline<Shape>& pipeline, Accumulators<Shape>& acc) {
  const Dequantizer dequantizer(packed, args.warp);
  const int packed_bytes = Dequantizer::packed_bytes(packed);
  const int m_tile_bytes = args.range.stage_k_tiles * packed_bytes;
  const int warpgroup_offset = args.warp / 4 * Shape::kMTiles * m_tile_bytes;
  // If gate and up differ in act-order, each packed tile comes twice. An even k-tile of tokens is in the first matrix's
  // order, so the second matrix's rows are zeroed for it, and an odd one is the reverse.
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

/// Leaves the base GEMM in `acc`, with all of the weights' scales applied.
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
