// What a moiety_layer is.
#pragma once

#include <variant>

#include "c_api/status.hpp"
#include "moiety/layer.hpp"

struct moiety_layer {
  std::variant<moiety::Layer, moiety::Experts> level;
  moiety::LayerConfig config;
  moiety::LayerWeights weights;
};

namespace moiety::c_api {

/// Calls `action` on the Layer or on the Experts.
decltype(auto) on_either(auto* layer, auto action) { return std::visit(action, required(layer, "layer")->level); }

auto& whole_layer(auto* layer, const char* reason) {
  auto* whole = std::get_if<Layer>(&required(layer, "layer")->level);
  if (whole == nullptr) fail(ErrorCode::kInvalidArgument, "layer: it is the experts alone, {}", reason);
  return *whole;
}

inline AdapterPool& pool_of(moiety_layer* layer) {
  return on_either(layer, [](auto& level) -> AdapterPool& { return level.adapters(); });
}

}  // namespace moiety::c_api
