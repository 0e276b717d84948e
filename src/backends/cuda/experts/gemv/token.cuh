// A pair's input in shared memory, as a plain vector with zeros after it.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/experts/gemv/teams.cuh"
#include "backends/cuda/gemm/input_transforms.cuh"

namespace moiety::cuda {

/// A team's multiplying warps fill it together.
template <DType Type>
class LoneToken {
 public:
  __device__ __forceinline__ LoneToken(const Product& product, std::uint8_t* memory, int input_bytes)
      : product_(product),
        input_(reinterpret_cast<uint4*>(memory)),
        operand_(reinterpret_cast<uint4*>(memory + input_bytes)),
        chunks_(round_up(product.depth, kFp8SliceDepth) / 8) {}

  __device__ __forceinline__ void fetch_input() const {
    const char* from = static_cast<const char*>(product_.input);
    for_each_chunk(chunks_, [&](int chunk) {
      const int bytes = min(max(product_.depth - chunk * 8, 0), 8) * 2;
      ptx::copy_first(ptx::shared_address(input_ + chunk), from + (bytes > 0 ? chunk * 16 : 0), bytes);
    });
  }

  __device__ __forceinline__ void collect_activations(const std::uint16_t* row) const {
    constexpr int kAtOnce = 4;
    const int written = ceil_div(product_.depth, 8);
#pragma unroll 1
    for (int first = threadIdx.x % kThreads; first - lane_index() < chunks_; first += kAtOnce * kThreads) {
      uint4 bits[kAtOnce];
      collect([&] {
        bool any_blank = false;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int chunk = first + i * kThreads;
          bits[i] = chunk < written ? ptx::peek_chunk(reinterpret_cast<const uint4*>(row) + chunk) : uint4{};
        }
#pragma unroll
        for (const uint4& eight : bits) any_blank |= has_blank_half(eight);
        return any_blank;
      });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kThreads < chunks_) input_[first + i * kThreads] = bits[i];
      }
    }
  }

  /// The order lands where the values that it picks will go.
  __device__ __forceinline__ void fetch_order(int expert) const {
    const auto* from = reinterpret_cast<const uint4*>(product_.records.order) + std::int64_t{expert} * order_chunks();
    for_each_chunk(order_chunks(),
                   [&](int chunk) { ptx::copy16(ptx::shared_address(operand_ + chunk), from + chunk); });
  }

  // Each of these waits for what was fetched, and returns the address of the vector to multiply.

  __device__ __forceinline__ std::uint32_t plain() const {
    ptx::wait_for_copies();
    return published(input_);
  }

  __device__ __forceinline__ std::uint32_t reordered() const {
    plain();
    for_each_chunk(order_chunks(), [&](int chunk) { operand_[chunk] = gather_eight(input_, operand_[chunk]); });
    return published(operand_);
  }

  __device__ __forceinline__ std::uint32_t in_fp8(float (&maxima)[kLoneMultiplyingWarps], float& scale) const {
    const auto for_each_eight = [&](auto visit) {
      for_each_chunk(chunks_, [&](int chunk) {
        const uint4 bits = input_[chunk];
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = load_float(&bits, Type, i);
        visit(chunk, values);
      });
    };
    ptx::wait_for_copies();
    float largest = 0;
    for_each_eight([&](int /*chunk*/, const float(&values)[8]) {
#pragma unroll
      for (const float value : values) largest = fmaxf(largest, fabsf(value));
    });
    maxima[warp_index() % kLoneMultiplyingWarps] = warp_max(largest);
    sync_team();
    scale = e4m3_scale(warp_max(maxima[lane_index() % kLoneMultiplyingWarps]));
    for_each_eight([&, factor = 1 / scale](int chunk, const float(&values)[8]) {
      reinterpret_cast<uint2*>(operand_)[chunk] = eight_to_e4m3(values, factor);
    });
    return published(operand_);
  }

 private:
  static constexpr int kThreads = kLoneMultiplyingThreads;

  __device__ __forceinline__ static void sync_team() {
    ptx::sync_threads(kFirstTeamBarrier + threadIdx.x / kThreads, kThreads);
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_chunk(int chunks, Visit visit) {
#pragma unroll 2
    for (int chunk = threadIdx.x % kThreads; chunk < chunks; chunk += kThreads) visit(chunk);
  }
  __device__ __forceinline__ static std::uint32_t published(const uint4* vector) {
    ptx::fence_async_proxy();
    sync_team();
    return ptx::shared_address(vector);
  }
  __device__ __forceinline__ int order_chunks() const { return product_.records.walked_slices() * kSliceDepth / 8; }

  const Product& product_;
  uint4* const input_;
  uint4* const operand_;
  const int chunks_;
};

}  // namespace moiety::cuda
