// What moiety knows of the CUDA graphs that capture its calls.
#pragma once

#include <cstdint>
#include <memory>

#include "backends/cuda/runtime/api.hpp"

namespace moiety::cuda {

struct Capture {
  std::uint64_t id = 0;  // 0 if the stream is not being captured
  cudaGraph_t graph = nullptr;
};

Capture capture_of(Stream stream);

/// Holds `object` until `graph`, its copies, its executables and their launches are gone.
void keep_for_graph(std::shared_ptr<const void> object, cudaGraph_t graph);

}  // namespace moiety::cuda
