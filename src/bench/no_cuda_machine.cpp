// Stands in for cuda_machine.cu in a build without nvcc.
#include "bench/machine.hpp"
#include "core/runtime.hpp"

namespace moiety::bench {

std::unique_ptr<Machine> cuda_machine(int index, bool /*try_cublas*/) {
  cuda_runtime(index);  // throws, with the reason
  return nullptr;
}

}  // namespace moiety::bench
