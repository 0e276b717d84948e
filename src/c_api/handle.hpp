// What a moiety_layer is.
#pragma once

#include <variant>

#include "c_api/status.hpp"
#include "moiety/layer.hpp"
#include "moiety/linear.hpp"

struct moiety_layer {
  std::variant<moiety::Layer, moiety::Experts, moiety::Linear> level;
  moiety::LayerConfig config;
  moiety::LayerWeights weights;
};

namespace moiety::c_api {

template <class Make>
moiety_status make_handle(moiety_layer** layer, Make make) {
  return guarded([&] {
    *required(layer, "layer") = nullptr;
    *layer = make();
  });
}

/// Calls `action` on the Layer, the Experts or the Linear.
decltype(auto) on_any(auto* layer, auto action) { return std::visit(action, required(layer, "layer")->level); }

auto& whole_layer(auto* layer, const char* reason) {
  auto* whole = std::get_if<Layer>(&required(layer, "layer")->level);
  if (std::holds_alternative<Linear>(layer->level)) {
    fail(ErrorCode::kInvalidArgument, "layer: it is a Linear, and this function needs a whole layer");
  }
  if (whole == nullptr) fail(ErrorCode::kInvalidArgument, "layer: it is the experts alone, {}", reason);
  return *whole;
}

inline const Linear& linear_of(const moiety_layer* layer) {
  const auto* linear = std::get_if<Linear>(&required(layer, "layer")->level);
  if (linear == nullptr) fail(ErrorCode::kInvalidArgument, "layer: it is not a Linear");
  return *linear;
}

inline AdapterPool& pool_of(moiety_layer* layer) {
  return on_any(layer, [](auto& level) -> AdapterPool& { return level.adapters(); });
}

}  // namespace moiety::c_api
