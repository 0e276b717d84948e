// The router's two launches, the logits and the selection. They launch on the current device.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/builtin.hpp"

namespace moiety::cuda {

MOIETY_HOST_DEVICE inline float sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

/// What the first leaves for the second, in the workspace.
struct RouterScratch {
  float* raw_logits = nullptr;      // [T, E]: W x
  float* adapter_terms = nullptr;   // [T, E], written where `adapted` is set
  std::int32_t* adapted = nullptr;  // [T]
};

/// Each of three results is computed if it has a place: the raw logits, the adapter terms and the shared weights.
struct LogitsParams {
  Strided input;
  Strided weight;
  Strided shared_gate;
  int experts = 0;
  int hidden = 0;
  RouterScratch scratch;
  Strided shared_weights;
  SlotLookup slots;
  const Factors* router_factors = nullptr;
  const Factors* shared_gate_factors = nullptr;
  DType factor_dtype = DType::kBF16;
  FaultFlags* faults = nullptr;
};

struct SelectParams {
  Strided logits;
  const float* adapter_terms = nullptr;
  const std::int32_t* adapted = nullptr;  // optional
  Strided bias;
  Strided selection_bias;
  Strided expert_scale;
  RouterConfig config;
  int experts = 0;
  int top_k = 0;
  Strided ids;
  Strided weights;
  float* kept_logits = nullptr;  // optional, [T, E]
  bool warms_icache = false;     // see warm_icache_then_run
};

/// Once for each device and type of weights, before the first launch.
void prepare_logits(DType weight_dtype);
void launch_logits(const LogitsParams& params, int sms, Stream stream);
void launch_select(const SelectParams& params, Stream stream);

}  // namespace moiety::cuda
