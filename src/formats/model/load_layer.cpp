// Copies a stored layer into canonical tensors on its device.
#include <algorithm>
#include <cmath>

#include "formats/formats.hpp"
#include "formats/io/in_parallel.hpp"
#include "formats/model/quantized/rounding.hpp"
#include "formats/model/quantized/unpack.hpp"
#include "formats/model/stored_layer.hpp"

namespace moiety::formats {
namespace {

// More threads do not read any faster, and for a GPU each may take a pinned buffer.
constexpr int kMaxReadingThreads = 8;

// Quantised projections are built as they are asked for. The copies of plain ones wait for `run`.
class LayerCopier {
 public:
  LayerCopier(const StoredLayer& stored, const LayerSpec& spec, const LayerRequest& request, const TensorFolder& folder,
              std::vector<Tensor>& storage)
      : stored_(stored), spec_(spec), request_(request), folder_(folder), storage_(storage) {}

  ExpertWeights experts(Target gate, Target up, Target down, DType dtype) {
    if (stored_[gate].weights.empty() || stored_[up].weights.empty() || is_rounded(gate)) {
      return {projection(gate, dtype), projection(up, dtype), projection(down, dtype)};
    }
    const auto [gate_weight, up_weight] = side_by_side(weights(gate), weights(up), dtype);
    const auto [gate_bias, up_bias] = side_by_side(biases(gate), biases(up), {});
    return {{gate_weight, gate_bias}, {up_weight, up_bias}, projection(down, dtype)};
  }

  Projection projection(Target target, DType dtype) {
    const StoredProjection& stored = stored_[target];
    const Destination to{request_.device, dtype, request_.threads, storage_};
    const std::string name = text("{}: {}", folder_.file().string(), name_of(target));
    const std::vector<Window> windows = spec_.windows_of(target);
    Projection result = !stored.quantized.empty() ? unpack(stored.quantized, windows, to)
                        : is_rounded(target)
                            ? round_to_nearest(name, stored.weights, windows[0], *request_.quantize, to)
                            : Projection{stack(weights(target), dtype)};
    result.bias = stack(biases(target), {});
    return result;
  }

  RouterWeights router() {
    const auto only = [&](std::span<const StoredView> views) {
      return views.empty() || !views[0].defined() ? TensorView() : stack(views, {}).select(0, 0);
    };
    const auto matrix = [&](Target target) {
      const StoredProjection& stored = stored_[target];
      if (stored.weights.empty() && stored.quantized.empty()) return TensorView();
      StoredView values = stored.weights.empty()
                              ? StoredView(passing_.emplace_back(dequantize(stored.quantized.front())).view())
                              : stored.weights.front();
      if (target == Target::kRouter && !spec_.router_input_scale.empty()) {
        Tensor scaled = for_layers_input(values.in_memory(passing_), spec_);
        values = passing_.emplace_back(std::move(scaled)).view();
      }
      return only({&values, 1});
    };
    return {.weight = matrix(Target::kRouter),
            .bias = only(stored_[Target::kRouter].biases),
            .selection_bias = only({&stored_.selection_bias, 1}),
            .shared_gate = matrix(Target::kSharedExpertGate),
            .expert_scale = only({&stored_.expert_scale, 1})};
  }

  void run() const {
    in_parallel(std::ssize(transfers_), std::min(request_.threads, kMaxReadingThreads),
                [&](std::int64_t index) { transfers_[index].from.copy_to(transfers_[index].to); });
    synchronize(request_.device);
  }

 private:
  struct Transfer {
    TensorView to;
    StoredView from;
  };

  bool is_rounded(Target target) const {
    return request_.quantize && Module{target}.is_routed() && !stored_[target].weights.empty();
  }

  // The layer's part of each expert's plain matrix.
  std::vector<StoredView> weights(Target target) {
    std::vector<StoredView> views = stored_[target].weights;
    const std::vector<Window> windows = spec_.windows_of(target);
    for (std::size_t i = 0; i < views.size(); ++i) views[i] = window_of(views[i], windows[i], passing_);
    return views;
  }

  std::vector<StoredView> biases(Target target) {
    std::vector<StoredView> views = stored_[target].biases;
    const std::vector<Window> windows = spec_.windows_of(target);
    for (std::size_t i = 0; i < views.size(); ++i) {
      views[i] = window_of(views[i].repeat(0), {Selection::all(1), windows[i].rows}, passing_).select(0, 0);
    }
    return views;
  }

  // Allocates a stack for `views`, with `parts` times their rows. Without a dtype it takes theirs, or f32 if they
  // differ.
  TensorView allocate(std::span<const StoredView> views, int parts, std::optional<DType> dtype) {
    const StoredView& first = views.front();
    const bool mixed = std::ranges::any_of(views, [&](const StoredView& view) { return view.dtype != first.dtype; });
    std::vector<std::int64_t> shape{std::ssize(views), parts * first.shape[0]};
    if (first.ndim == 2) shape.push_back(first.shape[1]);
    return storage_.emplace_back(dtype.value_or(mixed ? DType::kF32 : first.dtype), request_.device, shape);
  }

  TensorView fill(const TensorView& to, std::span<const StoredView> views) {
    for (std::int64_t i = 0; i < std::ssize(views); ++i) transfers_.push_back({to.select(0, i), views[i]});
    return to;
  }

  TensorView stack(std::span<const StoredView> views, std::optional<DType> dtype) {
    return views.empty() ? TensorView() : fill(allocate(views, 1, dtype), views);
  }

  std::pair<TensorView, TensorView> side_by_side(std::span<const StoredView> gates, std::span<const StoredView> ups,
                                                 std::optional<DType> dtype) {
    if (gates.empty()) return {};
    const TensorView both = allocate(gates, 2, dtype);
    const std::int64_t width = both.shape[1] / 2;
    return {fill(both.slice(1, 0, width), gates), fill(both.slice(1, width, width), ups)};
  }

  const StoredLayer& stored_;
  const LayerSpec& spec_;
  const LayerRequest& request_;
  const TensorFolder& folder_;
  std::vector<Tensor>& storage_;
  std::vector<Tensor> passing_;  // temporary copies that `transfers_` read
  std::vector<Transfer> transfers_;
};

std::vector<float> floats_of(const StoredView& vector) {
  std::vector<float> values(vector.elements());
  vector.copy_to(TensorView::contiguous(values.data(), DType::kF32, {}, {vector.elements()}));
  return values;
}

// Both norms divide the same hidden state by its root mean square. The router's also divides by the root of its size.
std::vector<float> router_input_scale(const StoredLayer& stored, const LayerSpec& spec) {
  if (!stored.input_norm.defined()) return {};
  std::vector<float> scale = floats_of(stored.router_norm);
  const std::vector<float> divisors = floats_of(stored.input_norm);
  for (std::size_t i = 0; i < scale.size(); ++i) {
    if (scale[i] != 0) scale[i] /= divisors[i] * std::sqrt(static_cast<float>(scale.size()));
    if (std::isfinite(scale[i])) continue;
    unsupported(spec.model.file.parent_path(),
                "{} of layer {} loses input {}, which the router reads; Python's moiety.load_model runs it",
                spec.model.family->router.input_norm, spec.index, i);
  }
  return scale;
}

}  // namespace

int count_experts(const std::filesystem::path& folder) { return read_model_spec(folder).experts; }

LoadedLayer load_layer(const LayerRequest& request) {
  if (request.dtype && !is_float(*request.dtype)) {
    fail(ErrorCode::kInvalidArgument, "dtype: expected f32, f16 or bf16, got {}", name_of(*request.dtype));
  }
  if (request.quantize) check_quantize_options(*request.quantize);
  std::optional<StoredModel> own;
  StoredModel& model = request.opened != nullptr ? *request.opened : own.emplace(request.folder);
  LayerSpec spec = layer_spec(model.spec(), request.index, request.local_experts, request.slices);
  const StoredLayer stored = find_layer(model, spec);
  spec.router_input_scale = router_input_scale(stored, spec);
  for (const Target target : {Target::kGate, Target::kUp, Target::kDown}) {
    if (!request.quantize || stored[target].quantized.empty()) continue;
    fail(ErrorCode::kInvalidArgument, "quantize: the experts in {} are quantised already, as {}",
         model.folder().path().string(), stored[target].format());
  }
  const std::vector<StoredView>& plain = stored[Target::kDown].weights;
  spec.dtype = request.dtype.value_or(plain.empty() ? spec.model.quantized_dtype : plain.front().dtype);
  // With act-order, down's quantisation groups are scattered over its inputs, so a plain slice would cut every group.
  // The channels are sorted by group before they are sliced. That changes no result, since the rows of gate and up are
  // permuted to match.
  if (request.slices.routed.divides()) spec.routed_orders = sorted_inputs(stored[Target::kDown].quantized);
  if (request.slices.shared.divides()) spec.shared_orders = sorted_inputs(stored[Target::kSharedDown].quantized);

  LoadedLayer layer{.config = spec.model.config};
  LayerCopier copier(stored, spec, request, model.tensors(), layer.storage);
  layer.weights = {
      .router = copier.router(),
      .routed = copier.experts(Target::kGate, Target::kUp, Target::kDown, spec.dtype),
      .shared = copier.experts(Target::kSharedGate, Target::kSharedUp, Target::kSharedDown, spec.dtype),
      .latent_in = copier.projection(Target::kLatentIn, spec.dtype),
      .latent_out = copier.projection(Target::kLatentOut, spec.dtype),
  };
  copier.run();
  model.folder().check_unchanged();
  layer.spec = std::make_shared<const LayerSpec>(std::move(spec));
  return layer;
}

}  // namespace moiety::formats
