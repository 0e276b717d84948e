// `Linear::forward` for plain weights on Hopper: one persistent GEMM over all outputs, with the tokens in the batch's
// order. A tile's expand is further k-tiles of its mainloop. Each adapter among its tokens brings its rank chunks of B
// as weights, and the shrunk rows as tokens, with zeros for the tokens of other adapters.
//
// The kernel before it is the shrink, which runs beside the base product of a short batch: only the expand waits for
// it. There is no split-K, so a token's bits depend on neither the tile nor the batch.
//
// The first warpgroup produces (producer.cuh), and one or two others consume (consumer.cuh).
#include "backends/cuda/gemm/mainloop.cuh"
#include "backends/cuda/linear/fused/consumer.cuh"
#include "backends/cuda/linear/fused/producer.cuh"
#include "backends/cuda/runtime/carveout.cuh"

namespace moiety::cuda {
namespace {

constexpr int kMostThreads = kProducerThreads + kMostTileTokens / 16 * kWarpSize;
static_assert(kMostThreads == kThreadsBesideShrink);

struct Header {
  StageRing ring;
  TileAdapters adapters;
};
static_assert(sizeof(Header) <= kProductHeaderBytes);

class ProductBlock {
 public:
  __device__ __forceinline__ ProductBlock(const ProductParams& params, const OperandMaps& maps) : params_(params) {
    if (warp_index() == 1) header().ring.barriers.init(StageRing::kFillers, blockDim.x / kWarpSize - kProducerWarps);
    if (warp_index() == 0 && lane_index() <= params.output_count) {
      arch::prefetch_map(lane_index() == 0 ? maps.input : maps.weights[lane_index() - 1]);
    }
    // These make the new mbarriers visible to TMA and to every warp.
    arch::fence_async_proxy();
    __syncthreads();
    let_next_kernel_start();
    if (warp_index() == kProducerWarps) prefetch_parameter(params);
  }

  __device__ __forceinline__ static Header& header() {
    extern __shared__ __align__(1024) std::uint8_t shared_bytes[];
    return *reinterpret_cast<Header*>(shared_bytes);
  }
  __device__ __forceinline__ static std::uint32_t after_header() {
    return arch::shared_address(&header()) + kProductHeaderBytes;
  }
  __device__ __forceinline__ StageCursor stages(int offset) const {
    return {params_.tiling, header().ring, after_header() + offset};
  }

 private:
  const ProductParams& params_;
};

template <DType Type>
__global__ void __launch_bounds__(kMostThreads + kWindowTokens, 1)
    narrow_product(const __grid_constant__ ProductParams params, const __grid_constant__ OperandMaps maps) {
  const ProductBlock block(params, maps);
  if (first_lane(warp_index()) < kProducerWarps) {
    ProductProducer<Type>(params, maps, ProductBlock::header().adapters, block.stages(0)).run();
  } else {
    const auto consume = [&](auto width) __attribute__((always_inline)) {
      ProductConsumer<Type, width.value>(params, block.stages(0)).run();
    };
    const int columns = params.tiling.tile.columns;
    columns <= 64 ? with_width<64, 8>(columns, consume) : with_width<128, 16, 80>(columns, consume);
  }
}

template <DType Type>
__global__ void __launch_bounds__(kMostThreads, 1)
    wide_product(const __grid_constant__ ProductParams params, const __grid_constant__ OperandMaps maps,
                 const __grid_constant__ OutputMaps outputs) {
  const ProductBlock block(params, maps);
  if (first_lane(warp_index()) < kProducerWarps) {
    arch::release_registers<88>();
    ProductProducer<Type>(params, maps, ProductBlock::header().adapters, block.stages(kStoreBufferBytes)).run();
  } else {
    arch::allocate_registers<208>();
    with_width<256, 64, 192>(
        params.tiling.tile.columns, [&](auto width) __attribute__((always_inline)) {
          ProductConsumer<Type, width.value>(params, block.stages(kStoreBufferBytes))
              .run(outputs, ProductBlock::after_header());
        });
  }
}

auto narrow_kernel(DType dtype) {
  return dtype == DType::kF16 ? narrow_product<DType::kF16> : narrow_product<DType::kBF16>;
}
auto wide_kernel(DType dtype) { return dtype == DType::kF16 ? wide_product<DType::kF16> : wide_product<DType::kBF16>; }

}  // namespace

void prepare_product(DType dtype, int shared_bytes) {
  const auto prepare = [&](auto* kernel) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                               shared_bytes),
          "give a kernel its shared memory");
    prefer_max_shared_memory(kernel);
  };
  prepare(narrow_kernel(dtype));
  prepare(wide_kernel(dtype));
}

void launch_product(DType dtype, const ProductParams& params, const OperandMaps& operands, const OutputMaps& outputs,
                    int blocks, Stream stream) {
  const Tiling& tiling = params.tiling;
  const LaunchShape shape{dim3(blocks), (1 + tiling.tile.warpgroups()) * kProducerThreads,
                          static_cast<std::size_t>(tiling.shared_bytes)};
  if (tiling.tile.wide()) {
    launch(wide_kernel(dtype), shape, stream, params, operands, outputs);
  } else {
    launch(narrow_kernel(dtype), shape, stream, params, operands);
  }
}

}  // namespace moiety::cuda
