#include <cstring>

#include "c_api/convert.hpp"
#include "c_api/growable.hpp"
#include "c_api/handle.hpp"
#include "core/short_list.hpp"

using namespace moiety;
using namespace moiety::c_api;

namespace {

static_assert(sizeof(detail::ForwardStamp) <= sizeof(moiety_saved::stamp));

moiety_saved saved_to_c(const Saved& saved) {
  moiety_saved c{saved.memory.data, saved.memory.bytes};
  std::memcpy(c.stamp, &saved.stamp, sizeof(saved.stamp));
  return c;
}

Saved saved_from_c(const moiety_saved* given) {
  Saved saved{{required(given, "saved")->memory, given->bytes}};
  std::memcpy(static_cast<void*>(&saved.stamp), given->stamp, sizeof(saved.stamp));
  return saved;
}

// A moiety_gradients as each level takes it. What a level has no use for is refused.
class GivenGradients {
 public:
  explicit GivenGradients(const moiety_gradients* given) : c_(read_struct(given, "gradients", moiety_gradients_init)) {
    check_range("gradients.adapter_count", static_cast<std::int64_t>(c_.adapter_count), 0, kMaxAdapters);
    for (size_t i = 0; i < c_.adapter_count; ++i) {
      const moiety_adapter_gradients& adapter = required(c_.adapters, "gradients.adapters")[i];
      check_reserved(adapter, "gradients.adapters");
      adapters_.push_back({adapter.id, from_c(adapter.loras, adapter.count)});
    }
  }

  Gradients of_experts() const {
    refuse({&c_.logits, &c_.router_logits}, "the experts alone have no router, so no logits and no router_logits");
    return {.output = from_c(c_.output, "gradients.output"),
            .input = from_c(c_.input, "gradients.input"),
            .routing_weights = from_c(c_.expert_weights, "gradients.expert_weights"),
            .shared_weights = from_c(c_.shared_weights, "gradients.shared_weights"),
            .adapters = adapters_};
  }

  LayerGradients of_layer() const {
    refuse({&c_.shared_weights}, "shared_weights are for the experts alone; a whole layer makes its own");
    return {.output = from_c(c_.output, "gradients.output"),
            .logits = from_c(c_.logits, "gradients.logits"),
            .input = from_c(c_.input, "gradients.input"),
            .router_logits = from_c(c_.router_logits, "gradients.router_logits"),
            .replay_weights = from_c(c_.expert_weights, "gradients.expert_weights"),
            .adapters = adapters_};
  }

  LinearGradients of_linear(const moiety_tensor* outputs, size_t count) const {
    refuse({&c_.output, &c_.logits, &c_.expert_weights, &c_.shared_weights, &c_.router_logits},
           "a Linear takes only those of its input and its adapters here");
    return {outputs_from_c(outputs, count, "output_gradients"), from_c(c_.input, "gradients.input"), adapters_};
  }

 private:
  static constexpr std::size_t kUsualAdapters = 16;

  static void refuse(std::initializer_list<const moiety_tensor*> tensors, const char* reason) {
    for (const moiety_tensor* tensor : tensors) {
      if (tensor->ndim != 0) fail(ErrorCode::kInvalidArgument, "gradients: {}", reason);
    }
  }

  moiety_gradients c_;
  ShortList<AdapterGradients, kUsualAdapters> adapters_;
};

// Null for the experts alone.
const Layer* whole_unless_linear(const moiety_layer* layer, const char* function_for_linear) {
  if (std::holds_alternative<Linear>(required(layer, "layer")->level)) {
    fail(ErrorCode::kInvalidArgument, "layer: it is a Linear, which takes {}", function_for_linear);
  }
  return std::get_if<Layer>(&layer->level);
}

}  // namespace

void moiety_gradients_init(moiety_gradients* gradients, size_t struct_size) {
  write_struct(gradients, struct_size, {});
}

moiety_status moiety_saved_bytes(const moiety_layer* layer, int64_t tokens, size_t* bytes) {
  return guarded([&] {
    *required(bytes, "bytes") = on_any(layer, [&]<class Level>(const Level& level) -> size_t {
      if constexpr (std::is_same_v<Level, Linear>) {
        return 0;
      } else {
        return level.saved_bytes(tokens);
      }
    });
  });
}

moiety_status moiety_forward_for_backward(const moiety_layer* layer, const moiety_batch* batch, void* memory,
                                          size_t memory_bytes, void* workspace, size_t workspace_bytes,
                                          moiety_stream stream, moiety_saved* saved) {
  return guarded([&] {
    *required(saved, "saved") = {};
    const auto forward = [&](const auto& level, const auto& its_batch) {
      return level.forward_for_backward(its_batch, {memory, memory_bytes}, {workspace, workspace_bytes}, {stream});
    };
    const Layer* whole = whole_unless_linear(layer, "moiety_linear_save");
    *saved = saved_to_c(whole != nullptr ? forward(*whole, layer_batch_from_c(batch))
                                         : forward(std::get<Experts>(layer->level), experts_batch_from_c(batch)));
  });
}

moiety_status moiety_logits(const moiety_layer* layer, const moiety_saved* saved, const moiety_tensor* logits,
                            moiety_stream stream) {
  return guarded([&] {
    whole_layer(layer, "which have no router")
        .logits(saved_from_c(saved), from_c(*required(logits, "logits"), "logits"), {stream});
  });
}

moiety_status moiety_backward_workspace_bytes(const moiety_layer* layer, int64_t tokens, size_t* bytes) {
  return guarded([&] {
    *required(bytes, "bytes") =
        on_any(layer, [&](const auto& level) { return level.backward_workspace_bytes(tokens); });
  });
}

moiety_status moiety_backward(const moiety_layer* layer, const moiety_saved* saved, const moiety_batch* batch,
                              const moiety_gradients* gradients, void* workspace, size_t workspace_bytes,
                              moiety_stream stream) {
  return guarded([&] {
    const Layer* whole = whole_unless_linear(layer, "moiety_linear_backward");
    const GivenGradients given(gradients);
    if (whole != nullptr) {
      whole->backward(saved_from_c(saved), layer_batch_from_c(batch), given.of_layer(), {workspace, workspace_bytes},
                      {stream});
    } else {
      std::get<Experts>(layer->level)
          .backward(saved_from_c(saved), experts_batch_from_c(batch), given.of_experts(), {workspace, workspace_bytes},
                    {stream});
    }
  });
}

moiety_status moiety_linear_save(const moiety_layer* layer, moiety_saved* saved) {
  return guarded([&] {
    *required(saved, "saved") = {};
    *saved = saved_to_c(linear_of(layer).save());
  });
}

moiety_status moiety_linear_backward(const moiety_layer* layer, const moiety_saved* saved, const moiety_batch* batch,
                                     const moiety_tensor* output_gradients, size_t count,
                                     const moiety_gradients* gradients, void* workspace, size_t workspace_bytes,
                                     moiety_stream stream) {
  return guarded([&] {
    linear_of(layer).backward(saved_from_c(saved), linear_batch_from_c(batch),
                              GivenGradients(gradients).of_linear(output_gradients, count),
                              {workspace, workspace_bytes}, {stream});
  });
}

moiety_status moiety_linear_backward_of_update(const moiety_layer* layer, const moiety_saved* saved,
                                               const moiety_batch* batch, const moiety_tensor* output_gradients,
                                               size_t count, const moiety_gradients* gradients, void* workspace,
                                               size_t workspace_bytes, moiety_stream stream) {
  return guarded([&] {
    linear_of(layer).backward_of_update(saved_from_c(saved), linear_batch_from_c(batch),
                                        GivenGradients(gradients).of_linear(output_gradients, count),
                                        {workspace, workspace_bytes}, {stream});
  });
}
