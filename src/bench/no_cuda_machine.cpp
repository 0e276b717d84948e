// Stands in for cuda_machine.cu and cublas_product.cpp in a build without nvcc.
#include "bench/base_product.hpp"
#include "bench/machine.hpp"
#include "core/runtime.hpp"

namespace moiety::bench {

std::unique_ptr<Machine> cuda_machine(int index, bool /*try_cublas*/) {
  cuda_runtime(index);  // throws, with the reason
  return nullptr;
}

std::unique_ptr<BaseProduct> cublas_product(const Machine& machine) {
  cuda_runtime(machine.device().index);
  return nullptr;
}

}  // namespace moiety::bench
