#include "layer/weight_updates.hpp"

#include <algorithm>
#include <cmath>

#include "core/numeric.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

// A bias of -infinity may be meant, so this looks only for finite values that rounding makes infinite.
bool overflows(const TensorView& values, DType dtype, Stream stream) {
  const Runtime& runtime = runtime_of(values.device);
  if (!runtime.find_non_finite({&values, 1}, dtype, stream)) return false;
  if (!runtime.find_non_finite({&values, 1}, DType::kF32, stream)) return true;
  const Tensor on_host(DType::kF32, Device(), std::span(values.shape).first(values.ndim));
  copy(on_host, values, stream);
  runtime.synchronize(stream);
  return std::ranges::any_of(std::span(static_cast<const float*>(on_host.view().data), values.elements()),
                             [&](float value) { return std::isfinite(value) && !is_finite_as(dtype, value); });
}

void check_update(const WeightUpdate& update, Device device, Stream stream) {
  const auto& [weight, values, name] = update;
  check_address(name.c_str(), weight);
  check_address(name.c_str(), values);
  if (weight.device != device) fail(ErrorCode::kInvalidArgument, "{}: it is no weight of this layer", name);
  if (!is_float(weight.dtype)) {
    fail(ErrorCode::kInvalidArgument, "{}: it is quantised; write to it in place, then call weights_changed", name);
  }
  if (!is_float(values.dtype) || shape_text(values) != shape_text(weight)) {
    fail(ErrorCode::kInvalidArgument, "{}: expected floats of shape {}, got {} of shape {}", name, shape_text(weight),
         name_of(values.dtype), shape_text(values));
  }
  if (values.dtype != weight.dtype && weight.dtype != DType::kF32 && overflows(values, weight.dtype, stream)) {
    fail(ErrorCode::kInvalidArgument, "{}: it holds a value that is too large for {}", name, name_of(weight.dtype));
  }
}

}  // namespace

StagedUpdates stage_updates(std::span<const WeightUpdate> updates, Device device, Stream stream) {
  // A replay would write while forwards on other streams read.
  if (!updates.empty() && runtime_of(device).is_capturing(stream)) {
    fail(ErrorCode::kInvalidArgument, "weights cannot be updated during a CUDA graph's capture; do it between replays");
  }
  for (const WeightUpdate& update : updates) check_update(update, device, stream);
  StagedUpdates staged;
  for (const WeightUpdate& update : updates) {
    TensorView source = update.values;
    const auto overwrites_source = [&](const WeightUpdate& other) { return may_overlap(other.weight, source); };
    if (source.device != device || std::ranges::any_of(updates, overwrites_source)) {
      const std::span shape = std::span(source.shape).first(source.ndim);
      copy(staged.storage.emplace_back(update.weight.dtype, device, shape), source, stream);
      source = staged.storage.back();
    }
    staged.transfers.push_back({update.weight, source});
  }
  return staged;
}

void change_weights(const LayerState& state, std::span<AdaptedRunner* const> runners,
                    std::span<const Transfer> transfers, bool counted, Stream stream) {
  const SwapLock::Changing between_forwards(state.forwards, stream);
  if (!transfers.empty()) ++state.weight_changes;
  // A fork waits, so that its child cannot inherit half-written weights. It does not wait for a registered back end,
  // which may need something that the forking thread holds, such as Python's GIL.
  std::shared_lock no_forks = hold_back_forks();
  for (const Transfer& transfer : transfers) copy(transfer.to, transfer.from, stream);
  const auto is_registered = [](const AdaptedRunner* runner) { return runner->choice().registered(); };
  if (std::ranges::any_of(runners, is_registered)) no_forks.unlock();
  for (const AdaptedRunner* runner : runners) runner->weights_changed(stream);
  if (counted && state.pool.holdings != nullptr) state.pool.holdings->weights_changed(stream);
}

}  // namespace moiety
