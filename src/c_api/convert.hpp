// Between the C structs and the C++ ones. Numbers from C are checked before they become enumerations.
#pragma once

#include "c_api/status.hpp"
#include "core/tensor_checks.hpp"
#include "moiety/detail/names.hpp"
#include "moiety/layer.hpp"
#include "moiety/linear.hpp"

namespace moiety::c_api {

/// `last` is for an argument that takes only the first few values.
template <class Enum>
Enum to_enum(std::int32_t value, const char* name, Enum last = detail::kLast<Enum>) {
  if (value < 0 || value > static_cast<std::int32_t>(last)) {
    fail(ErrorCode::kInvalidArgument, "{}: expected 0 to {}, got {}", name, static_cast<int>(last), value);
  }
  return static_cast<Enum>(value);
}

template <class Enum>
std::optional<Enum> to_optional_enum(std::int32_t value, const char* name, Enum last = detail::kLast<Enum>) {
  return value == MOIETY_DEFAULT ? std::nullopt : std::optional(to_enum(value, name, last));
}

inline void check_output_count(std::size_t count) {
  check_range("count", static_cast<std::int64_t>(count), 1, kMaxOutputs);
}

Device from_c(moiety_device device);
TensorView from_c(const moiety_tensor& tensor, const char* name);
Projection from_c(const moiety_projection& given, const char* name);
/// Without an origin.
Adapter from_c(const moiety_lora* loras, std::size_t count);
LayerConfig from_c(const moiety_config* given);
LayerWeights from_c(const moiety_weights* given);
Batch experts_batch_from_c(const moiety_batch* given);
LayerBatch layer_batch_from_c(const moiety_batch* given);
/// Without its outputs.
LinearBatch linear_batch_from_c(const moiety_batch* given);
std::array<TensorView, kMaxOutputs> outputs_from_c(const moiety_tensor* given, std::size_t count, const char* name);

moiety_device to_c(Device device);
moiety_tensor to_c(const TensorView& view);
moiety_config to_c(const LayerConfig& config);
moiety_weights to_c(const LayerWeights& weights);
moiety_batch to_c(const Batch& batch);

}  // namespace moiety::c_api
