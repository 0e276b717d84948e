// The K loop over quantised weights: each thread decodes its own operands, and wgmma takes them from registers.
// With few tokens it is bound by the number of its instructions, so the format is chosen outside it.
#pragma once

#include "backends/cuda/hopper/ptx.cuh"
#include "backends/cuda/hopper/wgmma.cuh"
#include "backends/cuda/packed/decode.cuh"
#include "backends/cuda/pipeline/stages.cuh"
#include "backends/cuda/pipeline/sums.cuh"

namespace moiety::cuda {

template <class Shape, DType Type, Codes Kind>
class PackedSteps {
 public:
  using At = typename Stages<Shape>::At;

  __device__ __forceinline__ PackedSteps(const Records& records, int rows, int warp, Stages<Shape>& stages,
                                         RingBarriers<Shape::kStages>& ring, At& at, Sums<Shape>& sums)
      : decoder_(records, warp),
        stages_(stages),
        ring_(ring),
        at_(at),
        sums_(sums),
        rows_(rows),
        record_bytes_(records.bytes),
        step_slices_(records.slices_per_step),
        group_offset_(warp / 4 * Shape::kBlocks * step_slices_ * record_bytes_),
        slices_left_(records.walked_slices()),
        // With two orders, an even slice of tokens is in the first matrix's and an odd one in the second's.
        rows_of_slice_{records.two_orders ? 0x0000FFFF : ~0U, records.two_orders ? 0xFFFF0000 : ~0U} {}

  // wgmma reads its registers until it has finished, so a warpgroup decodes while the other one multiplies.
  __device__ __forceinline__ void run() {
    pin();
#pragma unroll 1
    while (slices_left_ > 0) {
      const int slices = min(step_slices_, slices_left_);
      ring_.wait_until_full(at_);
      ptx::fence_async_proxy();
#pragma unroll 1
      for (int slice = 0; slice < slices; slice += kBatchSlices) run_batch(slice);
      ring_.empty[at_.index].arrive_as_warp();
      at_.advance();
      slices_left_ -= slices;
    }
    pin();
  }

 private:
  // A batch is two records: two slices of one block, or one slice of two.
  static constexpr int kBatchSlices = 2 / Shape::kBlocks;
  static constexpr bool kOneBlock = Shape::kBlocks == 1;
  static constexpr int kWidthStep = 16;  // finer would only add code: each format has its own copy

  __device__ __forceinline__ void pin() {
#pragma unroll
    for (auto& block : sums_.values) ptx::pin<Shape::kTileRows / 2>(block);
  }

  __device__ __forceinline__ void run_batch(int slice) {
    const std::uint8_t* record = stages_.weight_tiles[at_.index] + group_offset_ + slice * record_bytes_;
    const std::uint32_t kept = slices_left_ % 2 == 0 ? rows_of_slice_[0] : rows_of_slice_[1];
    SliceFragments fragments[2];
    decoder_.decode({record, record + record_bytes_},
                    {kOneBlock ? rows_of_slice_[0] : kept, kOneBlock ? rows_of_slice_[1] : kept}, fragments);
    multiply(fragments, ptx::descriptor(stages_.tokens(at_, slice)));
  }

  __device__ __forceinline__ void multiply(const SliceFragments (&fragments)[2], std::uint64_t tokens) {
    static_assert(kOneBlock || Shape::kTokenSlices == 1, "two blocks' records are neighbours");
    ptx::with_width<Shape::kTileRows, kWidthStep>(
        rows_, [&](auto width) __attribute__((always_inline)) {
          ptx::wgmma_fence();
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const int record = kOneBlock ? i / 4 : i % 2;
            const int k = kOneBlock ? i % 4 : i / 2;
            const int offset = ptx::descriptor_offset(kOneBlock ? record * Shape::kTileRows : 0, k);
            ptx::Wgmma<width.value>::template run<Type>(sums_.values[kOneBlock ? 0 : record], fragments[record][k],
                                                        tokens + offset, i >= Shape::kBlocks || accumulates_ != 0);
          }
          ptx::wgmma_commit();
          ptx::wgmma_wait<0>();
        });
    accumulates_ = 1;
  }

  Decoder<Type, Kind> decoder_;
  Stages<Shape>& stages_;
  RingBarriers<Shape::kStages>& ring_;
  At& at_;
  Sums<Shape>& sums_;
  const int rows_;
  const int record_bytes_;
  const int step_slices_;
  const int group_offset_;
  int slices_left_;
  const std::uint32_t rows_of_slice_[2];
  int accumulates_ = 0;
};

/// Leaves the base product in `sums`, with all of the weights' scales applied.
template <class Shape, DType Type>
__device__ __forceinline__ void run_packed_steps(const Records& records, int expert, int rows, int warp,
                                                 Stages<Shape>& stages, RingBarriers<Shape::kStages>& ring,
                                                 typename Stages<Shape>::At& at, Sums<Shape>& sums) {
  const float2 scales = reinterpret_cast<const float2*>(records.matrix_scales)[expert];
  with_codes(
      records.codes, [&](auto codes) __attribute__((always_inline)) {
        PackedSteps<Shape, Type, codes.value>(records, rows, warp, stages, ring, at, sums).run();
      });
#pragma unroll
  for (auto& block : sums.values) {
#pragma unroll
    for (int i = 0; i < Shape::kTileRows / 2; ++i) block[i] *= i / 2 % 2 == 0 ? scales.x : scales.y;
  }
}

}  // namespace moiety::cuda
