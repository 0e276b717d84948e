#include <algorithm>
#include <chrono>
#include <thread>

#include "bench/cuda_support.cuh"
#include "core/runtime.hpp"
#include "core/weight_reader.hpp"

namespace moiety::bench {
namespace {

constexpr int kThreads = 256;
constexpr int kWarp = 32;

__global__ void fill_random(void* data, DType dtype, std::int64_t count, float deviation, std::uint64_t seed) {
  const std::int64_t step = std::int64_t{gridDim.x} * kThreads;
  for (std::int64_t i = std::int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += step) {
    store_float(data, dtype, i, deviation * random_value(i, seed));
  }
}

// One warp for each row.
__global__ void multiply_rows(WeightReader matrices, std::int64_t expert, std::int64_t columns, const float* vector,
                              float* product) {
  float sum = 0;
  for (std::int64_t i = threadIdx.x; i < columns; i += kWarp) sum += matrices.value(expert, blockIdx.x, i) * vector[i];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
  if (threadIdx.x == 0) product[blockIdx.x] = sum;
}

class CudaMachine final : public Machine {
 public:
  CudaMachine(int index, bool try_cublas)
      : device_{DeviceKind::kCuda, index}, name_(runtime_of(device_).device_name()), try_cublas_(try_cublas) {
    check(cudaSetDevice(index), "select the GPU");
    cudaStream_t stream = nullptr;
    check(cudaStreamCreate(&stream), "create a stream");
    stream_ = {stream, cudaStreamDestroy};
  }

  Device device() const override { return device_; }
  std::string name() const override { return name_; }
  Stream stream() const override { return {stream_.get()}; }
  int threads() const override { return 0; }

  std::size_t free_bytes() const override {
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "tell the free memory");
    return free;
  }

  void settle() const override {
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    least_free_ = free_bytes();
  }

  void settle_if_freed() const override {
    if (free_bytes() >= least_free_ + (1 << 30)) settle();
  }

  Rates measure_rates(DType dtype) const override { return measure_cuda_rates(*this, dtype, try_cublas_); }
  std::optional<double> measure_fp8_rate() const override {
    return try_cublas_ ? cublas_fp8_rate(*this) : std::nullopt;
  }

  Tensor random(DType dtype, std::initializer_list<std::int64_t> shape, float deviation,
                std::uint64_t seed) const override {
    Tensor tensor(dtype, device_, shape);
    fill_random<<<2048, kThreads, 0, stream_.get()>>>(tensor.view().data, dtype, tensor.view().elements(), deviation,
                                                      seed);
    check(cudaGetLastError(), "draw random values");
    return tensor;
  }

  std::vector<float> multiply(const TensorView& matrix, std::span<const float> vector) const override {
    return multiply_quantized({.weight = matrix.repeat(0)}, 0, vector);
  }

  // Plain weights too.
  std::vector<float> multiply_quantized(const Projection& projection, std::int64_t expert,
                                        std::span<const float> vector) const override {
    const std::int64_t rows = projection.out();
    const std::int64_t columns = projection.in();
    if (scratch_.view().elements() < rows + columns) scratch_ = Tensor(DType::kF32, device_, {rows + columns});
    auto* input = static_cast<float*>(scratch_.view().data);
    std::vector<float> product(rows);
    plain_copy(input, vector.data(), vector.size_bytes());
    multiply_rows<<<rows, kWarp, 0, stream_.get()>>>(WeightReader(projection), expert, columns, input, input + columns);
    check(cudaGetLastError(), "start the check");
    plain_copy(product.data(), input + columns, rows * sizeof(float));
    check(cudaStreamSynchronize(stream_.get()), "finish the check");
    return product;
  }

  void plain_copy(void* to, const void* from, std::size_t bytes) const override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copy");
  }

  Timer record(std::function<void()> work) const override {
    least_free_ = std::min(least_free_, free_bytes());
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, capture(work).get()), "instantiate a graph");
    const Owned<cudaGraphExec_t> replay(executable, cudaGraphExecDestroy);
    return [replay, stream = stream_, start = make_event(), stop = make_event()] {
      check(cudaEventRecord(start.get(), stream.get()), "record an event");
      check(cudaGraphLaunch(replay.get(), stream.get()), "replay a graph");
      check(cudaEventRecord(stop.get(), stream.get()), "record an event");
      return elapsed_us(start.get(), stop.get());
    };
  }

 private:
  Owned<cudaGraph_t> capture(const std::function<void()>& work) const {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeRelaxed), "begin a capture");
    try {
      work();
    } catch (...) {
      if (cudaStreamEndCapture(stream_.get(), &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();
      throw;
    }
    check(cudaStreamEndCapture(stream_.get(), &graph), "capture a graph");
    return {graph, cudaGraphDestroy};
  }

  Device device_;
  std::string name_;
  bool try_cublas_;
  Owned<cudaStream_t> stream_;
  mutable Tensor scratch_;
  mutable std::size_t least_free_ = 0;  // while something was timed, since the last settle
};

}  // namespace

std::unique_ptr<Machine> cuda_machine(int index, bool try_cublas) {
  return std::make_unique<CudaMachine>(index, try_cublas);
}

}  // namespace moiety::bench
