// A pair's input in shared memory, as an unswizzled vector with zeros after it.
#pragma once

#include "backends/cuda/arch/sm80.cuh"
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/experts/gemv/teams.cuh"
#include "backends/cuda/gemm/input_transforms.cuh"

namespace moiety::cuda {

/// A team's consumers fill it together. A thread has the same 16-byte chunks in every method, so it needs no barrier to
/// read its own. `published` makes the whole vector visible to the others, and to wgmma.
template <DType Type>
class GemvToken {
 public:
  __device__ __forceinline__ GemvToken(const GemmParams& gemm, std::uint8_t* memory, int input_bytes)
      : gemm_(gemm),
        input_(reinterpret_cast<uint4*>(memory)),
        transformed_(reinterpret_cast<uint4*>(memory + input_bytes)),
        chunks_(round_up(gemm.k, kFp8TileK) / 8) {}

  __device__ __forceinline__ void fetch_input() const {
    const char* from = static_cast<const char*>(gemm_.input);
    for_each_chunk(chunks_, [&](int chunk) {
      const int bytes = min(max(gemm_.k - chunk * 8, 0), 8) * 2;
      arch::copy_first(arch::shared_address(input_ + chunk), from + (bytes > 0 ? chunk * 16 : 0), bytes);
    });
  }

  __device__ __forceinline__ void poll_activations(const std::uint16_t* row) const {
    constexpr int kAtOnce = 4;
    const int written = ceil_div(gemm_.k, 8);
#pragma unroll 1
    for (int first = threadIdx.x % kThreads; first - lane_index() < chunks_; first += kAtOnce * kThreads) {
      uint4 bits[kAtOnce];
      poll([&] {
        bool any_sentinel = false;
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) {
          const int chunk = first + i * kThreads;
          bits[i] = chunk < written ? arch::load16_relaxed(reinterpret_cast<const uint4*>(row) + chunk) : uint4{};
        }
#pragma unroll
        for (const uint4& eight : bits) any_sentinel |= has_sentinel_half(eight);
        return any_sentinel;
      });
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i * kThreads < chunks_) input_[first + i * kThreads] = bits[i];
      }
    }
  }

  /// Fetches the act-order into the place of the reordered vector. `reordered` overwrites each chunk as it uses it.
  __device__ __forceinline__ void fetch_order(int expert) const {
    const auto* from = reinterpret_cast<const uint4*>(gemm_.packed.order) + std::int64_t{expert} * order_chunks();
    for_each_chunk(order_chunks(),
                   [&](int chunk) { arch::copy16(arch::shared_address(transformed_ + chunk), from + chunk); });
  }

  // Each of these waits for what was fetched, and returns the address of the vector to multiply.

  __device__ __forceinline__ std::uint32_t plain() const {
    arch::wait_for_copies();
    return published(input_);
  }

  __device__ __forceinline__ std::uint32_t reordered() const {
    plain();
    for_each_chunk(order_chunks(), [&](int chunk) { transformed_[chunk] = gather_eight(input_, transformed_[chunk]); });
    return published(transformed_);
  }

  __device__ __forceinline__ std::uint32_t in_fp8(float (&maxima)[kGemvConsumerWarps], float& scale) const {
    const auto for_each_eight = [&](auto visit) {
      for_each_chunk(chunks_, [&](int chunk) {
        const uint4 bits = input_[chunk];
        float values[8];
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] = load_float(&bits, Type, i);
        visit(chunk, values);
      });
    };
    arch::wait_for_copies();
    float largest = 0;
    for_each_eight([&](int /*chunk*/, const float(&values)[8]) {
#pragma unroll
      for (const float value : values) largest = fmaxf(largest, fabsf(value));
    });
    maxima[warp_index() % kGemvConsumerWarps] = warp_max(largest);
    sync_team();
    scale = e4m3_scale(warp_max(maxima[lane_index() % kGemvConsumerWarps]));
    for_each_eight([&, factor = 1 / scale](int chunk, const float(&values)[8]) {
      reinterpret_cast<uint2*>(transformed_)[chunk] = eight_to_e4m3(values, factor);
    });
    return published(transformed_);
  }

 private:
  static constexpr int kThreads = kGemvConsumerThreads;

  __device__ __forceinline__ static void sync_team() {
    arch::sync_threads(kFirstTeamBarrier + threadIdx.x / kThreads, kThreads);
  }

  template <class Visit>
  __device__ __forceinline__ static void for_each_chunk(int chunks, Visit visit) {
#pragma unroll 2
    for (int chunk = threadIdx.x % kThreads; chunk < chunks; chunk += kThreads) visit(chunk);
  }
  __device__ __forceinline__ static std::uint32_t published(const uint4* vector) {
    arch::fence_async_proxy();
    sync_team();
    return arch::shared_address(vector);
  }
  __device__ __forceinline__ int order_chunks() const { return gemm_.packed.walked_k_tiles() * kTileK / 8; }

  const GemmParams& gemm_;
  uint4* const input_;
  uint4* const transformed_;
  const int chunks_;
};

}  // namespace moiety::cuda
