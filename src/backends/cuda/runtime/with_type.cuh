// From a dtype known at run time to one known at compile time.
#pragma once

#include <type_traits>

#include "moiety/tensor.hpp"

namespace moiety::cuda {

/// Calls visit(std::integral_constant) for whichever of the listed types `dtype` is.
template <DType... kTypes, class Visit>
__device__ __forceinline__ void with_type(DType dtype, Visit visit) {
  ((dtype == kTypes ? visit(std::integral_constant<DType, kTypes>{}) : void()), ...);
}

template <class Visit>
__device__ __forceinline__ void with_float_type(DType dtype, Visit visit) {
  with_type<DType::kBF16, DType::kF16, DType::kF32>(dtype, visit);
}

}  // namespace moiety::cuda
