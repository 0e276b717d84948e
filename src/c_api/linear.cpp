#include <vector>

#include "c_api/convert.hpp"
#include "c_api/handle.hpp"
#include "c_api/options.hpp"

using namespace moiety;
using namespace moiety::c_api;

namespace {

static_assert(MOIETY_MAX_OUTPUTS == kMaxOutputs);

Options linear_options(const moiety_options* given) {
  const LoadOptions options = from_c(given);
  if (options.device || options.dtype || options.no_combine || options.quantize || options.parallel.any() ||
      options.shard != Shard() || options.shared_shard || !options.local_experts.empty()) {
    fail(ErrorCode::kInvalidArgument, "options: a Linear takes none of those for a whole layer or for loading one");
  }
  return static_cast<const Options&>(options);
}

LinearBatch linear_batch(const moiety_batch* given, const moiety_tensor* outputs, size_t count) {
  LinearBatch batch = linear_batch_from_c(given);
  batch.outputs = outputs_from_c(outputs, count, "outputs");
  return batch;
}

}  // namespace

moiety_status moiety_linear_create(const moiety_projection* weights, size_t count, const moiety_options* options,
                                   moiety_layer** layer) {
  return make_handle(layer, [&] {
    check_output_count(count);
    std::vector<Projection> projections(count);
    for (size_t i = 0; i < count; ++i) projections[i] = from_c(required(weights, "weights")[i], "weights");
    return new moiety_layer{Linear(projections, linear_options(options))};
  });
}

moiety_status moiety_linear_from_shape(int64_t in, const int64_t* outs, size_t count, int32_t dtype,
                                       moiety_device device, const moiety_options* options, moiety_layer** layer) {
  return make_handle(layer, [&] {
    check_output_count(count);
    required(outs, "outs");
    const LinearShape shape{in, {outs, outs + count}, to_enum(dtype, "dtype", DType::kBF16), from_c(device)};
    return new moiety_layer{Linear::from_shape(shape, linear_options(options))};
  });
}

moiety_status moiety_linear_forward(const moiety_layer* layer, const moiety_batch* batch, const moiety_tensor* outputs,
                                    size_t count, void* workspace, size_t workspace_bytes, moiety_stream stream) {
  return guarded([&] {
    linear_of(layer).forward(linear_batch(batch, outputs, count), {workspace, workspace_bytes}, {stream});
  });
}

moiety_status moiety_linear_add_update(const moiety_layer* layer, const moiety_batch* batch,
                                       const moiety_tensor* outputs, size_t count, void* outputs_ready, void* workspace,
                                       size_t workspace_bytes, moiety_stream stream) {
  return guarded([&] {
    LinearBatch call = linear_batch(batch, outputs, count);
    call.outputs_ready = outputs_ready;
    linear_of(layer).add_update(call, {workspace, workspace_bytes}, {stream});
  });
}
