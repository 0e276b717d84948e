#include "backends/cuda/combine/combine.hpp"
#include "backends/cuda/runtime/launch.cuh"

namespace moiety::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kFeatures = 8;  // for each thread
constexpr int kTermsInFlight = 8;

template <DType Type>
struct alignas(16) Eight {
  static constexpr int kWords = size_of(Type) / 2;
  uint4 words[kWords];

  __device__ void load(const Combine& combine, const Terms& terms, int row, int pair, int feature) {
    const std::int64_t offset = (Type == DType::kF32 ? pair : row) * combine.row_pitch + feature;
#pragma unroll
    for (int i = 0; i < kWords; ++i) words[i] = __ldcs(static_cast<const uint4*>(terms.rows) + offset / 8 * kWords + i);
  }
  __device__ void add_to(float (&sums)[kFeatures], float weight) const {
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) sums[i] = fmaf(weight, load_float(words, Type, i), sums[i]);
  }
};

template <DType Type>
__device__ void store_packed(void* to, const float (&sums)[kFeatures]) {
  Eight<Type> packed;
#pragma unroll
  for (int i = 0; i < kFeatures; ++i) store_float(packed.words, Type, i, sums[i]);
#pragma unroll
  for (int i = 0; i < packed.kWords; ++i) static_cast<uint4*>(to)[i] = packed.words[i];
}

__device__ void store(const Combine& combine, int token, int choice, int feature, const float (&sums)[kFeatures]) {
  const Strided& output = combine.output;
  char* to = static_cast<char*>(output.data) +
             (output.offset(token, feature) + choice * combine.output_choice_stride) * size_of(output.dtype);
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

template <DType Type>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Combine combine, int slices) {
  let_next_kernel_start();
  const int feature = (blockIdx.x % slices * kThreads + threadIdx.x) * kFeatures;
  const int output_row = blockIdx.x / slices;
  const int token = combine.separate ? output_row / combine.top_k : output_row;
  const int first_choice = combine.separate ? output_row % combine.top_k : 0;
  const int end_choice = combine.separate ? first_choice + 1 : combine.top_k;
  const Terms& routed = combine.terms[kRouted];
  const Terms& shared = combine.terms[kShared];

  // The experts kernel lets this one start only after the plan has ended, so the plan can be read ahead of the wait.
  int rows[kTermsInFlight];
  const auto find_rows = [&](int first) {
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      rows[i] = first + i < end_choice ? __ldcg(routed.row_of_pair + token * combine.top_k + first + i) : kNone;
    }
  };
  prefetch_parameter(combine);
  find_rows(first_choice);
  const int shared_row = shared.rows != nullptr ? __ldcg(shared.row_of_pair + token) : kNone;
  wait_for_previous_kernel();
  if (feature >= combine.hidden || (combine.masked && rows[0] < 0)) return;

  Eight<Type> shared_values;
  if (shared_row >= 0) shared_values.load(combine, shared, shared_row, token, feature);
  float sums[kFeatures] = {};
  for (int first = first_choice; first < end_choice; find_rows(first += kTermsInFlight)) {
    Eight<Type> values[kTermsInFlight];
    float weights[kTermsInFlight];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      if (rows[i] >= 0) values[i].load(combine, routed, rows[i], token * combine.top_k + first + i, feature);
    }
    // One dtype for all the loads, so that none waits for another's conversion.
    const auto load_weights = [&](DType dtype) {
#pragma unroll
      for (int i = 0; i < kTermsInFlight; ++i) {
        const int choice = min(first + i, end_choice - 1);
        weights[i] = routed.weights ? load_float(routed.weights.data, dtype, routed.weights.offset(token, choice)) : 1;
      }
    };
    if (routed.weights.dtype == DType::kF32) {
      load_weights(DType::kF32);
    } else if (routed.weights.dtype == DType::kBF16) {
      load_weights(DType::kBF16);
    } else {
      load_weights(DType::kF16);
    }
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      if (rows[i] >= 0) values[i].add_to(sums, weights[i]);
    }
  }
#pragma unroll
  for (float& sum : sums) sum = __fmul_rn(sum, combine.routed_scale);
  if (shared_row >= 0) shared_values.add_to(sums, shared.weights ? shared.weights.value(token) : 1);
  if (combine.addend) {
#pragma unroll
    for (int i = 0; i < kFeatures; ++i) sums[i] += combine.addend.value(token, min(feature + i, combine.hidden - 1));
  }
  store(combine, token, first_choice, feature, sums);
}

}  // namespace

void launch_combine(const Combine& combine, Stream stream) {
  const int slices = ceil_div(combine.hidden, kThreads * kFeatures);
  const unsigned output_rows = combine.tokens * (combine.separate ? combine.top_k : 1);
  const auto kernel = combine.row_dtype == DType::kBF16  ? combine_kernel<DType::kBF16>
                      : combine.row_dtype == DType::kF16 ? combine_kernel<DType::kF16>
                                                         : combine_kernel<DType::kF32>;
  launch(kernel, {dim3(output_rows * slices), kThreads}, stream, combine, slices);
}

}  // namespace moiety::cuda
