// A GPU's read bandwidth and dense matrix rate.
#include <algorithm>
#include <optional>

#include "backends/cuda/arch/mma.cuh"
#include "bench/cuda_support.cuh"
#include "bench/libraries.hpp"
#include "bench/timing.hpp"

namespace moiety::bench {
namespace {

// Launches are queued back to back, so that no time includes the host's. The burst ends before the GPU's power limit
// would lower its clock.
double burst_median_us(cudaStream_t stream, const std::function<void()>& launch) {
  constexpr int kLaunches = 8;
  std::vector<Owned<cudaEvent_t>> ends(kLaunches);
  std::generate(ends.begin(), ends.end(), make_event);
  for (const auto& end : ends) {
    launch();
    check(cudaGetLastError(), "start a kernel that measures the GPU");
    check(cudaEventRecord(end.get(), stream), "record an event");
  }
  std::vector<double> times;
  for (int i = 1; i < kLaunches; ++i) times.push_back(elapsed_us(ends[i - 1].get(), ends[i].get()));
  return median(times);
}

__global__ void __launch_bounds__(1024) read_all(const uint4* values, std::size_t count, std::uint32_t* sink) {
  const std::size_t step = std::size_t{gridDim.x} * blockDim.x;
  std::uint32_t sum = 0;
#pragma unroll 8
  for (std::size_t i = std::size_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += step) {
    const uint4 value = __ldcs(values + i);
    sum += value.x ^ value.y ^ value.z ^ value.w;
  }
  if (sum == 1) *sink = 1;  // keeps the loads
}

double read_bandwidth(const Machine& machine, int processors, std::uint32_t* sink) {
  const auto count = static_cast<std::int64_t>(std::min(std::size_t{4} << 30, machine.free_bytes() / 2) / 16);
  const Tensor buffer = machine.random(DType::kF32, {count, 4}, 1, 0);
  const auto* values = static_cast<const uint4*>(buffer.view().data);
  const cudaStream_t stream = cuda::native(machine.stream());
  double best = 0;
  for (const int blocks : {2 * processors, 4 * processors, 4096, 32768}) {
    const double time = burst_median_us(stream, [&] { read_all<<<blocks, 1024, 0, stream>>>(values, count, sink); });
    best = std::max(best, buffer.bytes() / time);
  }
  return best;
}

constexpr int kSize = 8192;
constexpr double kProductOperations = 2.0 * kSize * kSize * kSize;

std::optional<double> cublas_rate(const Machine& machine, DType dtype) {
  const Tensor a = machine.random(dtype, {kSize, kSize}, 1, 1);
  const Tensor b = machine.random(dtype, {kSize, kSize}, 1, 2);
  const Tensor c(dtype, machine.device(), {kSize, kSize});

  void* library = open_library("libcublas");
  const std::shared_ptr<void> owner = create(library, "cublasCreate_v2", "cublasDestroy_v2");
  if (owner == nullptr) return std::nullopt;
  void* handle = owner.get();
  const cudaDataType type = dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
  const float one = 1;
  const float zero = 0;
  bool works = call(library, "cublasSetStream_v2", handle, cuda::native(machine.stream()));
  const double time = burst_median_us(cuda::native(machine.stream()), [&] {
    works &= call(library, "cublasGemmEx", handle, kTransposed, kPlain, kSize, kSize, kSize, &one, a.view().data, type,
                  kSize, b.view().data, type, kSize, &zero, c.view().data, type, kSize, kComputeF32, kDefaultAlgorithm);
  });
  if (!works) return std::nullopt;
  return kProductOperations / time;
}

// One block for each row.
__global__ void fill_fp8(std::uint8_t* codes) {
  for (int i = blockIdx.x * kSize + threadIdx.x; i < (blockIdx.x + 1) * kSize; i += blockDim.x) {
    codes[i] = to_e4m3(random_value(i, 4));
  }
}

constexpr int kTileM = 64, kTileN = 128, kTileK = 16;
constexpr int kWarpgroups = 4;
constexpr int kTiles = 4;
constexpr int kRepeats = 2048;

// Names a tile in shared memory that is stored as unswizzled blocks of 8 rows by 16 bytes.
[[maybe_unused]] __device__ std::uint64_t describe(const void* tile) {
  constexpr std::uint64_t kStepAlongK = 128 / 16, kStepAlongRows = 256 / 16;
  return (__cvta_generic_to_shared(tile) & 0x3FFFF) / 16 | kStepAlongK << 16 | kStepAlongRows << 32;
}

#define MOIETY_4_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MOIETY_16_SUMS(i) MOIETY_4_SUMS(i), MOIETY_4_SUMS(i + 4), MOIETY_4_SUMS(i + 8), MOIETY_4_SUMS(i + 12)
#define MOIETY_64_SUMS MOIETY_16_SUMS(0), MOIETY_16_SUMS(16), MOIETY_16_SUMS(32), MOIETY_16_SUMS(48)

// Keeps the tensor cores busy with random tiles that never leave shared memory.
__global__ void __launch_bounds__(128 * kWarpgroups) multiply_tiles(std::uint32_t* sink) {
  constexpr int kTileValues = (kTileM + kTileN) * kTileK;
  __shared__ alignas(128) std::uint16_t values[kTiles * kTileValues];
  for (int i = threadIdx.x; i < kTiles * kTileValues; i += blockDim.x) values[i] = to_bf16(random_value(i, 3));
  float sums[kTileM * kTileN / 128] = {};
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncthreads();
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    asm volatile("wgmma.fence.sync.aligned;" : MOIETY_64_SUMS::"memory");
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const std::uint16_t* a = values + tile * kTileValues;
      asm volatile(
          "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
          "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, "
          "%23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, "
          "%44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
          "}, %64, %65, 1, 1, 1, 0, 0;"
          : MOIETY_64_SUMS
          : "l"(describe(a)), "l"(describe(a + kTileM * kTileK)));
    }
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : MOIETY_64_SUMS::"memory");
  }
#else
  __syncthreads();
  const uint4 a = reinterpret_cast<const uint4*>(values)[threadIdx.x];
  const uint2 b = reinterpret_cast<const uint2*>(values + kTileValues)[threadIdx.x];
  for (int repeat = 0; repeat < kRepeats * kTiles; ++repeat) {
#pragma unroll
    for (int i = 0; i < kTileN / 8; ++i) cuda::arch::mma<DType::kBF16>(sums + 4 * i, a, b);
  }
#endif
  if (sums[0] == 1) *sink = 1;
}

double tensor_core_rate(cudaStream_t stream, int processors, std::uint32_t* sink) {
  const double time =
      burst_median_us(stream, [&] { multiply_tiles<<<processors, 128 * kWarpgroups, 0, stream>>>(sink); });
  return 2.0 * kTileM * kTileN * kTileK * kTiles * kRepeats * kWarpgroups * processors / time;
}

}  // namespace

std::optional<double> cublas_fp8_rate(const Machine& machine) {
  constexpr int kTransposeA = 3, kFastAccumulation = 25;  // from cublasLt.h
  const cudaStream_t stream = cuda::native(machine.stream());
  const Tensor factors(DType::kF8E4M3, machine.device(), {2, kSize, kSize});
  const Tensor product(DType::kBF16, machine.device(), {kSize, kSize});
  const Tensor scratch(DType::kU8, machine.device(), {32 << 20});

  void* library = open_library("libcublasLt");
  const auto matrix_of = [&](cudaDataType type) {
    return create(library, "cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy", type, std::uint64_t{kSize},
                  std::uint64_t{kSize}, std::int64_t{kSize});
  };
  const auto handle = create(library, "cublasLtCreate", "cublasLtDestroy");
  const auto plan = create(library, "cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy", kComputeF32, CUDA_R_32F);
  const auto in = matrix_of(CUDA_R_8F_E4M3);
  const auto out = matrix_of(CUDA_R_16BF);
  const auto set = [&](int attribute, auto value) {
    return call(library, "cublasLtMatmulDescSetAttribute", plan.get(), attribute, &value, sizeof(value));
  };
  if (!handle || !plan || !in || !out || !set(kTransposeA, kTransposed) || !set(kFastAccumulation, std::int8_t{1})) {
    return std::nullopt;
  }

  auto* codes = static_cast<std::uint8_t*>(factors.view().data);
  fill_fp8<<<2 * kSize, 256, 0, stream>>>(codes);
  const float one = 1;
  const float zero = 0;
  const void* any_algorithm = nullptr;
  bool works = true;
  const double time = burst_median_us(stream, [&] {
    works &= call(library, "cublasLtMatmul", handle.get(), plan.get(), &one, codes, in.get(), codes + kSize * kSize,
                  in.get(), &zero, product.view().data, out.get(), product.view().data, out.get(), any_algorithm,
                  scratch.view().data, scratch.bytes(), stream);
  });
  return works ? std::optional(kProductOperations / time) : std::nullopt;
}

Rates measure_cuda_rates(const Machine& machine, DType dtype, bool try_cublas) {
  int processors = 0;
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, machine.device().index),
        "count the multiprocessors");
  const Tensor sink_memory(DType::kI32, machine.device(), {1});
  auto* sink = static_cast<std::uint32_t*>(sink_memory.view().data);
  const double bandwidth = read_bandwidth(machine, processors, sink);
  if (const auto rate = try_cublas ? cublas_rate(machine, dtype) : std::nullopt) return {bandwidth, *rate, "cuBLAS"};
  return {bandwidth, tensor_core_rate(cuda::native(machine.stream()), processors, sink),
          "a tensor-core loop, for want of cuBLAS"};
}

}  // namespace moiety::bench
