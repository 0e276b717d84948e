#include "bench/base_product.hpp"
#include "bench/cuda_support.cuh"
#include "bench/libraries.hpp"
#include "core/text.hpp"

namespace moiety::bench {
namespace {

constexpr std::int64_t kScratchBytes = 32 << 20;  // what cuBLAS recommends for Hopper

class CublasProduct final : public BaseProduct {
 public:
  explicit CublasProduct(const Machine& machine)
      : stream_(cuda::native(machine.stream())), scratch_(DType::kU8, machine.device(), {kScratchBytes}) {
    if (handle_ == nullptr) fail(ErrorCode::kUnsupported, "this suite compares with cuBLAS, which was not found");
    cudaStream_t side = nullptr;
    check(cudaStreamCreateWithFlags(&side, cudaStreamNonBlocking), "create a stream");
    side_ = {side, cudaStreamDestroy};
  }

  void run(const DenseOperands& operands) const override { multiply(operands, stream_); }

  void* run_beside(const DenseOperands& operands) const override {
    check(cudaEventRecord(forked_.get(), stream_), "record an event");
    check(cudaStreamWaitEvent(side_.get(), forked_.get()), "wait for an event");
    multiply(operands, side_.get());
    check(cudaEventRecord(finished_.get(), side_.get()), "record an event");
    return finished_.get();
  }

 private:
  void multiply(const DenseOperands& operands, cudaStream_t stream) const {
    const auto& [weights, input, output] = operands;
    const cudaDataType type = weights.dtype == DType::kF16 ? CUDA_R_16F : CUDA_R_16BF;
    const auto out = static_cast<int>(weights.shape[0]);
    const auto in = static_cast<int>(weights.shape[1]);
    const auto tokens = static_cast<int>(input.shape[0]);
    const float one = 1;
    const float zero = 0;
    // Setting the stream resets the workspace. With its own, cuBLAS would allocate inside the captured graph.
    const bool works =
        call(library_, "cublasSetStream_v2", handle_.get(), stream) &&
        call(library_, "cublasSetWorkspace_v2", handle_.get(), scratch_.view().data, scratch_.bytes()) &&
        call(library_, "cublasGemmEx", handle_.get(), kTransposed, kPlain, out, tokens, in, &one, weights.data, type,
             in, input.data, type, in, &zero, output.data, type, out, kComputeF32, kDefaultAlgorithm);
    if (!works) fail(ErrorCode::kUnsupported, "cuBLAS refused a product of {} by {} by {}", tokens, in, out);
  }

  void* library_ = open_library("libcublas");
  std::shared_ptr<void> handle_ = create(library_, "cublasCreate_v2", "cublasDestroy_v2");
  cudaStream_t stream_;
  Tensor scratch_;
  Owned<cudaStream_t> side_;
  Owned<cudaEvent_t> forked_ = make_event();
  Owned<cudaEvent_t> finished_ = make_event();
};

}  // namespace

std::unique_ptr<BaseProduct> cublas_product(const Machine& machine) { return std::make_unique<CublasProduct>(machine); }

}  // namespace moiety::bench
