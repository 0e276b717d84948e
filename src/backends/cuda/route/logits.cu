// The router's GEMM, W x. It has one kernel for decode and one for prefill, which give the same bits.
#include <algorithm>

#include "backends/cuda/route/extras.cuh"
#include "backends/cuda/route/long_batch.cuh"
#include "backends/cuda/route/short_batch.cuh"

namespace moiety::cuda {
namespace {

// The first blocks compute the extras, and the others W x.
struct Roles {
  unsigned extras_blocks;
  int extras_tokens;  // for each block
  bool packed;
};

__global__ void __launch_bounds__(kShortBatchThreads, 1)
    short_batch_kernel(const __grid_constant__ LogitsParams params, Roles roles) {
  let_next_kernel_start();
  prefetch_parameter(params);
  if (blockIdx.x >= roles.extras_blocks) {
    multiply_short_batch(params, blockIdx.x - roles.extras_blocks, roles.packed);
  } else {
    const std::int64_t first = std::int64_t{blockIdx.x} * roles.extras_tokens;
    compute_extras(params, first,
                   static_cast<int>(std::min<std::int64_t>(roles.extras_tokens, params.input.rows - first)));
  }
}

struct LongBatchKernel {
  void (*function)(LogitsParams);
  std::size_t shared_bytes;
};

template <DType kInput, DType kWeight>
LongBatchKernel long_batch_for() {
  using Stage = LongBatchStage<kInput, kWeight>;
  static_assert(Stage::kCount * sizeof(Stage) <= kLeastSharedBytes);
  return {long_batch_kernel<kInput, kWeight>, Stage::kCount * sizeof(Stage)};
}

template <DType kInput>
LongBatchKernel long_batch_for(DType weight) {
  return weight == DType::kBF16  ? long_batch_for<kInput, DType::kBF16>()
         : weight == DType::kF16 ? long_batch_for<kInput, DType::kF16>()
                                 : long_batch_for<kInput, DType::kF32>();
}

LongBatchKernel long_batch_for(DType input, DType weight) {
  return input == DType::kBF16  ? long_batch_for<DType::kBF16>(weight)
         : input == DType::kF16 ? long_batch_for<DType::kF16>(weight)
                                : long_batch_for<DType::kF32>(weight);
}

bool has_packed_rows(const Strided& matrix) {
  return matrix.column_stride == 1 && reinterpret_cast<std::uintptr_t>(matrix.data) % 16 == 0 &&
         (matrix.rows == 1 || matrix.row_stride * size_of(matrix.dtype) % 16 == 0);
}

}  // namespace

void prepare_logits(DType weight_dtype) {
  for (const DType input_dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
    const LongBatchKernel kernel = long_batch_for(input_dtype, weight_dtype);
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel.function),
                               cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(kernel.shared_bytes)),
          "give the router's kernel its shared memory");
  }
}

void launch_logits(const LogitsParams& params, int sms, Stream stream) {
  const bool multiplies = params.scratch.raw_logits != nullptr;
  const bool has_extras = params.scratch.adapted != nullptr || params.shared_weights;
  if (!multiplies && !has_extras) return;
  const std::int64_t tokens = params.input.rows;
  const bool packed = params.hidden % 8 == 0 && has_packed_rows(params.input) && has_packed_rows(params.weight);

  // A long batch's tile takes about as long as three waves of short ones.
  const std::int64_t short_tiles = ceil_div(tokens, kMmaTokens) * ceil_div(params.experts, kMmaExperts);
  const bool is_long = multiplies && packed && short_tiles > 3 * sms;
  const std::int64_t gemm_blocks = multiplies && !is_long ? short_tiles : 0;
  const auto extras_tokens = static_cast<int>(std::min<std::int64_t>(ceil_div(tokens, sms), kMaxExtrasTokens));
  const Roles roles{has_extras ? static_cast<unsigned>(ceil_div(tokens, extras_tokens)) : 0, extras_tokens, packed};

  if (const auto blocks = static_cast<unsigned>(roles.extras_blocks + gemm_blocks); blocks > 0) {
    launch(short_batch_kernel, {dim3(blocks), kShortBatchThreads}, stream, params, roles);
  }
  if (is_long) {
    const LongBatchKernel kernel = long_batch_for(params.input.dtype, params.weight.dtype);
    const auto blocks = static_cast<unsigned>(ceil_div(tokens, kLongTile) * ceil_div(params.experts, kLongTile));
    launch(kernel.function, {dim3(blocks), kLongBatchThreads, kernel.shared_bytes}, stream, params);
  }
}

}  // namespace moiety::cuda
