#include "formats/model/layer_spec.hpp"

#include <set>

#include "core/text.hpp"

namespace moiety::formats {
namespace {

void check_width(std::string_view option, std::string_view owner, std::int64_t width, const Cut& cut) {
  if (width >= cut.count) return;
  fail(ErrorCode::kInvalidArgument, "{}: the {} width of {} cannot be cut into {} slices, as each needs a channel",
       option, owner, width, cut.count);
}

}  // namespace

std::vector<Window> LayerSpec::windows_of(Target target) const {
  const auto [out, in] = model.shape_of({target}).value_or(MatrixShape());
  std::vector<Window> windows(experts_of(target).size(), {Selection::all(out), Selection::all(in)});
  if (target > Target::kSharedDown) return windows;

  const bool routed = Module{target}.is_routed();
  const ChannelOrders& orders = routed ? routed_orders : shared_orders;
  const bool down = target == Target::kDown || target == Target::kSharedDown;
  const Range range = (routed ? slices.routed : slices.shared).of(down ? in : out);
  for (std::size_t expert = 0; expert < windows.size(); ++expert) {
    Selection& channels = down ? windows[expert].columns : windows[expert].rows;
    channels.range = range;
    if (orders.empty()) continue;
    channels.listed.assign(orders[expert].begin() + range.begin, orders[expert].begin() + range.end());
  }
  return windows;
}

Tensor for_layers_input(const TensorView& matrices, const LayerSpec& spec) {
  Tensor result(DType::kF32, {}, std::span(matrices.shape).first(matrices.ndim));
  copy(result, matrices);
  const std::span values(static_cast<float*>(result.view().data), matrices.elements());
  const std::vector<float>& scale = spec.router_input_scale;
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= scale[i % scale.size()];
  return result;
}

LayerSpec layer_spec(ModelSpec model, int index, std::span<const int> local_experts, const Slices& slices) {
  model.require_moe(index);
  std::set<int> seen;
  for (const int expert : local_experts) {
    if (expert < 0 || expert >= model.experts) {
      fail(ErrorCode::kInvalidArgument, "local_experts: {} is not one of the model's {} experts", expert,
           model.experts);
    }
    if (!seen.insert(expert).second) fail(ErrorCode::kInvalidArgument, "local_experts: {} is given twice", expert);
  }
  check_width("shard", "experts'", model.width, slices.routed);
  if (model.shared_width > 0) check_width("shared_shard", "shared expert's", model.shared_width, slices.shared);
  std::vector<int> experts(local_experts.begin(), local_experts.end());
  for (int expert = 0; local_experts.empty() && expert < model.experts; ++expert) experts.push_back(expert);
  return {.model = std::move(model), .index = index, .local_experts = std::move(experts), .slices = slices};
}

}  // namespace moiety::formats
