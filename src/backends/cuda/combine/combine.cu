// The combine: each token's weighted sum of its experts' outputs.
#include "backends/cuda/arch/warp.cuh"
#include "backends/cuda/combine/combine.hpp"
#include "backends/cuda/runtime/warm_icache.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFeatures = 8;  // for each thread
static_assert(kMaxTopK <= kWarpSize);

template <DType Type>
struct alignas(16) Eight {
  static constexpr int kWords = size_of(Type) / 2;
  uint4 words[kWords];

  Eight() = default;
  /// Zeros for a row below 0.
  __device__ Eight(const Combine& combine, const Terms& terms, int row, int feature) {
    const uint4* from =
        static_cast<const uint4*>(terms.rows) +
        (std::uint64_t{static_cast<unsigned>(row)} * static_cast<unsigned>(combine.row_pitch) + feature) / kFeatures *
            kWords;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = row >= 0 ? __ldcs(from + i) : uint4{};
  }
  __device__ void add_to(float (&sums)[kFeatures], float weight) const {
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) sums[i] = fmaf(weight, load_float(words, Type, i), sums[i]);
  }
};

template <DType Type>
__device__ void store_packed(void* to, const float (&sums)[kFeatures], bool live = true) {
  Eight<Type> packed;
#pragma unroll
  for (int i = 0; i < kFeatures; ++i) store_float(packed.words, Type, i, sums[i]);
#pragma unroll
  for (int i = 0; i < packed.kWords; ++i) {
    if (live) static_cast<uint4*>(to)[i] = packed.words[i];
  }
}

__device__ void store(const Combine& combine, char* to, int feature, const float (&sums)[kFeatures]) {
  const Strided& output = combine.output;
  if (output.column_stride == 1 && feature + kFeatures <= combine.hidden &&
      reinterpret_cast<std::uintptr_t>(to) % 16 == 0) {
    if (output.dtype == DType::kBF16) return store_packed<DType::kBF16>(to, sums);
    if (output.dtype == DType::kF16) return store_packed<DType::kF16>(to, sums);
    return store_packed<DType::kF32>(to, sums);
  }
#pragma unroll
  for (int i = 0; i < kFeatures; ++i) {
    if (feature + i < combine.hidden) store_float(to, output.dtype, i * output.column_stride, sums[i]);
  }
}

__device__ float read_past_l1(const Strided& values, int row, int column) {
  const std::int64_t at = values.offset(row, column);
  if (values.dtype == DType::kF32) return __ldcg(static_cast<const float*>(values.data) + at);
  const std::uint16_t bits = __ldcg(static_cast<const std::uint16_t*>(values.data) + at);
  return load_float(&bits, values.dtype, 0);
}

struct Term {
  int row = kNone;
  float weight = 0;
};

// This runs before the wait for the previous kernel. It reads only the plan and the batch, past L1, and those are
// complete: no kernel between the plan and this one lets its successor start before the plan has ended.
template <DType Type>
__device__ Term find_term(const Terms& terms, int token, int choice, int top_k) {
  const int pair = token * top_k + choice;
  const int row = __ldcg(terms.row_of_pair + pair);
  const float weight = terms.weights ? read_past_l1(terms.weights, token, choice) : 1;
  // A term without a row reads as zeros. A bad id gets a weight of NaN, which makes its token NaN.
  return row < 0 ? Term{row, row == kInvalid ? NAN : 0} : Term{Type == DType::kF32 ? pair : row, weight};
}

/// Lane i of each warp finds term i. `InFlight` terms are loaded at once. For `Usual`, see `is_usual`.
template <DType Type, int InFlight, bool Usual>
__device__ void combine_row(const Combine& combine, int output_row, int feature, bool warms_icache) {
  const int token = combine.separate ? output_row / combine.top_k : output_row;
  const int first_choice = output_row - token * (combine.separate ? combine.top_k : 1);
  const int terms = combine.separate ? 1 : combine.top_k;
  const Terms& routed = combine.terms[kRouted];
  const Terms& shared = combine.terms[kShared];
  const Term own =
      lane_index() < terms ? find_term<Type>(routed, token, first_choice + lane_index(), combine.top_k) : Term{};
  const Term shared_term = shared.rows != nullptr ? find_term<Type>(shared, token, 0, 1) : Term{};
  const std::int64_t offset = combine.output.offset(token, feature) + first_choice * combine.output_choice_stride;
  char* to = static_cast<char*>(combine.output.data) + offset * size_of(Usual ? Type : combine.output.dtype);
  const bool masked = combine.masked && first_lane(own.row) == kNone;
  const bool written = feature < combine.hidden && !masked;

  warm_icache_then_run(Usual && warms_icache, [&](bool live) {
    live = live && written;
    const Eight<Type> shared_values(combine, shared, live ? shared_term.row : kNone, feature);
    float sums[kFeatures] = {};
#pragma unroll 1
    for (int first = 0; first < terms; first += InFlight) {
      Eight<Type> values[InFlight];
#pragma unroll
      for (int i = 0; i < InFlight; ++i) {
        const int row = from_lane(first + i, own.row);
        values[i] = {combine, routed, live ? row : kNone, feature};
      }
#pragma unroll
      for (int i = 0; i < InFlight; ++i) values[i].add_to(sums, __shfl_sync(kAllLanes, own.weight, first + i));
    }
#pragma unroll
    for (float& sum : sums) sum = __fmul_rn(sum, combine.routed_scale);
    if (shared_term.row != kNone) shared_values.add_to(sums, shared_term.weight);
    if (Usual) return store_packed<Type>(to, sums, live);
    if (!live) return;
    if (combine.addend) {
#pragma unroll
      for (int i = 0; i < kFeatures; ++i) sums[i] += combine.addend.value(token, min(feature + i, combine.hidden - 1));
    }
    store(combine, to, feature, sums);
  });
}

template <DType Type, int InFlight, bool Usual>
__global__ void __launch_bounds__(kThreads, !Usual         ? 4
                                            : InFlight > 2 ? 8
                                                           : 12)
    combine_kernel(const __grid_constant__ Combine combine, int rows, int rows_at_once, unsigned blocks_per_row,
                   bool warms_icache) {
  let_next_kernel_start();
  prefetch_parameter(combine);
  const int feature = (blockIdx.x % blocks_per_row * kThreads + threadIdx.x) * kFeatures;
  combine.live.for_each(rows, blockIdx.x / blocks_per_row, rows_at_once,
                        [&](int row) { combine_row<Type, InFlight, Usual>(combine, row, feature, warms_icache); });
  wait_for_previous_kernel();  // with slabs a block may have had no row, and so no wait
}

/// Whether there is no addend, and the output is made of aligned runs of eight values of the rows' type.
bool is_usual(const Combine& combine) {
  const Strided& output = combine.output;
  return !combine.addend && output.dtype == combine.row_dtype && output.column_stride == 1 &&
         (combine.hidden | output.row_stride | combine.output_choice_stride) % kFeatures == 0 &&
         reinterpret_cast<std::uintptr_t>(output.data) % 16 == 0;
}

template <DType Type>
auto kernel_for(const Combine& combine) {
  if (!is_usual(combine)) return combine_kernel<Type, 8, false>;
  return combine.separate || combine.top_k <= 2 ? combine_kernel<Type, 2, true> : combine_kernel<Type, 8, true>;
}

}  // namespace

void launch_combine(const Combine& combine, Stream stream) {
  const unsigned blocks_per_row = ceil_div(combine.hidden, kThreads * kFeatures);
  const int rows = combine.tokens * (combine.separate ? combine.top_k : 1);
  const int rows_at_once = combine.live.at_once(rows, blocks_per_row * kThreads);
  const unsigned blocks = rows_at_once * blocks_per_row;
  // Only blocks that start before the previous kernel ends have time to warm the instruction cache.
  constexpr unsigned kMaxWarmingBlocks = 1024;
  const auto kernel = combine.row_dtype == DType::kBF16  ? kernel_for<DType::kBF16>(combine)
                      : combine.row_dtype == DType::kF16 ? kernel_for<DType::kF16>(combine)
                                                         : combine_kernel<DType::kF32, 4, false>;
  launch(kernel, {dim3(blocks), kThreads}, stream, combine, rows, rows_at_once, blocks_per_row,
         blocks <= kMaxWarmingBlocks && combine.live.count == nullptr && kernels_overlap());
}

}  // namespace moiety::cuda
