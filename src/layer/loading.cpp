#include "layer/loading.hpp"

#include <algorithm>

#include "core/field_checks.hpp"
#include "core/threads.hpp"
#include "layer/distributed/parallel_call.hpp"
#include "layer/distributed/part.hpp"

namespace moiety {
namespace {

Device default_device_of(const LayerOptions& options) {
  return options.parallel.any() ? Peers(options.parallel).device() : default_device_for(options.backend);
}

}  // namespace

formats::LayerRequest request_for(int index, const LoadOptions& options, const LayerOptions& part) {
  check_fields(options);
  check_backend_name(part.backend);
  const Device device = options.device ? *options.device : default_device_of(part);
  runtime_of(device);
  return {.index = index,
          .device = device,
          .dtype = options.dtype,
          .local_experts = part.local_experts,
          .slices = slices_of(part),
          .quantize = options.quantize,
          .threads = part.threads > 0 ? part.threads : cpu::usable_threads()};
}

void release_repacked(std::span<AdaptedRunner* const> runners, LayerWeights& weights, std::vector<Tensor>& storage) {
  std::vector<const void*> released;
  for (AdaptedRunner* runner : runners) runner->release_quantized_weights(released);
  const auto is_released = [&](const TensorView& view) { return std::ranges::count(released, view.data) > 0; };
  detail::for_each_projection(weights, [&](std::string_view /*name*/, Projection& projection) {
    for (TensorView* view : quantized_views(projection)) {
      if (is_released(*view)) view->data = nullptr;
    }
  });
  std::erase_if(storage, is_released);
}

}  // namespace moiety
