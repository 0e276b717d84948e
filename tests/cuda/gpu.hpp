// What a host program does with CUDA itself: streams, graphs, and asking for the free memory.
#pragma once

#include <cuda_runtime_api.h>

#include <cmath>
#include <functional>
#include <memory>

#include "backends/cuda/runtime/api.hpp"
#include "support/backends.hpp"

namespace moiety::test {

/// By default it is ordered with the default stream, on which the tests prepare and read their tensors.
class OwnStream {
 public:
  explicit OwnStream(unsigned flags = cudaStreamDefault) {
    cudaStream_t stream = nullptr;
    cuda::check(cudaSetDevice(Device::best().index), "select the GPU");
    cuda::check(cudaStreamCreateWithFlags(&stream, flags), "create a stream");
    stream_.reset(stream, cudaStreamDestroy);
  }
  operator Stream() const { return {stream_.get()}; }  // NOLINT(google-explicit-constructor)

 private:
  std::shared_ptr<CUstream_st> stream_;
};

class Graph {
 public:
  /// In the strictest mode, where an allocation or a wait on any thread fails.
  Graph(Stream stream, const std::function<void()>& work) : stream_(cuda::native(stream)) {
    cudaGraph_t graph = nullptr;
    cuda::check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal), "begin a capture");
    try {
      work();
    } catch (...) {
      cudaStreamEndCapture(stream_, &graph);
      throw;
    }
    cuda::check(cudaStreamEndCapture(stream_, &graph), "end the capture");
    cudaGraphExec_t executable = nullptr;
    cuda::check(cudaGraphInstantiate(&executable, graph, 0), "instantiate the graph");
    executable_.reset(executable, cudaGraphExecDestroy);
    cuda::check(cudaGraphGetNodes(graph, nullptr, &nodes_), "count the graph's nodes");
    cudaGraphDestroy(graph);
  }

  void replay() const { cuda::check(cudaGraphLaunch(executable_.get(), stream_), "replay the graph"); }
  void* executable() const { return executable_.get(); }
  std::size_t nodes() const { return nodes_; }

 private:
  cudaStream_t stream_;
  std::shared_ptr<CUgraphExec_st> executable_;
  std::size_t nodes_ = 0;
};

/// By every process on the GPU.
inline std::int64_t device_bytes_in_use() {
  std::size_t free = 0;
  std::size_t total = 0;
  cuda::check(cudaSetDevice(Device::best().index), "select the GPU");
  cuda::check(cudaDeviceSynchronize(), "finish the GPU's work");
  cuda::check(cudaMemGetInfo(&free, &total), "ask for the free memory");
  return static_cast<std::int64_t>(total - free);
}

/// As `same_bits`, and names the first element that differs.
inline testing::AssertionResult identical(const TensorView& actual, const TensorView& expected) {
  if (same_bits(actual, expected)) return testing::AssertionSuccess();
  const auto read = [](const TensorView& view) {
    if (is_float(view.dtype)) return values_of(view);
    const std::vector<std::int64_t> ids = ids_of(view);
    return std::vector<float>(ids.begin(), ids.end());
  };
  const std::vector<float> got = read(actual);
  const std::vector<float> wanted = read(expected);
  testing::AssertionResult failure = testing::AssertionFailure();
  const std::size_t row = wanted.size() / expected.shape[0];
  std::size_t differing = 0;
  for (std::size_t i = 0; i < std::min(got.size(), wanted.size()); ++i) {
    if (got[i] == wanted[i] || (std::isnan(got[i]) && std::isnan(wanted[i])) || differing++ > 0) continue;
    failure << "row " << i / row << ", element " << i % row << " is " << got[i] << ", not " << wanted[i] << "; ";
  }
  return failure << differing << " of " << wanted.size() << " values differ";
}

}  // namespace moiety::test
