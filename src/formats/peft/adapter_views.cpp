#include "formats/peft/adapter_views.hpp"

#include <algorithm>

#include "formats/model/stored_layer.hpp"
#include "formats/peft/fused_layout.hpp"

namespace moiety::formats {
namespace {

constexpr std::string_view kOrAPart = "; or else the file lacks some experts, as one rank's part of a save does";

// [E, r, in] and [E, out, r]. A factor that experts share has a stride of zero.
struct Stacks {
  TensorView a;
  TensorView b;
};

TensorView as_stack(const AdapterTensor& tensor, const TensorView& view, int experts) {
  if (view.ndim == 2) return view.repeat(0, experts);
  if (view.shape[0] == 1) return view.select(0, 0).repeat(0, experts);
  if (view.shape[0] != experts) {
    for_another_model(tensor, text("the model has {} experts{}", experts, view.shape[0] < experts ? kOrAPart : ""));
  }
  return view;
}

[[noreturn]] void misfit(const Update& update, bool a_is_wrong, const MatrixShape& shape) {
  for_another_model(a_is_wrong ? *update.a : *update.b,
                    text("the model's {} is [{}, {}]", describe(update.module), shape.out, shape.in));
}

// Of a fused pair, in either orientation.
void check_sizes(const Update& update, const MatrixShape& shape, int experts) {
  if (update.a->shape[0] != experts * update.rank) {
    for_another_model(*update.a,
                      text("{} experts of rank {} take {} rows{}", experts, update.rank, experts * update.rank,
                           update.a->shape[0] < experts * update.rank ? kOrAPart : ""));
  }
  const std::int64_t a_side = update.a->shape[1];
  if (std::minmax(a_side, update.b->shape[0]) == std::minmax(shape.in, shape.out)) return;
  misfit(update, a_side != shape.in && a_side != shape.out, shape);
}

Stacks unpack(const Update& update, const Stacks& fused, const FusedLayout& layout, int experts) {
  const TensorView a = fused.a.split(0, experts);
  const TensorView b = layout.grouped ? fused.b.split(1, experts).transpose(0, 1)
                                      : fused.b.split(1, update.rank).transpose(1, 2).transpose(0, 1);
  return layout.swapped ? Stacks{b.transpose(1, 2), a.transpose(1, 2)} : Stacks{a, b};
}

void place(const Update& update, const Stacks& stacks, Target target, bool interleaved, AdapterViews& views) {
  std::vector<ExpertViews>& experts = views[static_cast<std::size_t>(target)];
  experts.resize(stacks.a.shape[0]);
  const bool all = update.module.expert == kAllExperts;
  const int end = all ? static_cast<int>(experts.size()) : update.module.expert + 1;
  for (int expert = all ? 0 : update.module.expert; expert < end; ++expert) {
    if (experts[expert].a.defined()) {
      bad_file(*update.a->file, "tensor {} adapts a matrix that another tensor adapts too", in_quotes(update.a->name));
    }
    const TensorView b = stacks.b.select(0, expert);
    experts[expert] = {stacks.a.select(0, expert), update.module.with_up ? half_of(b, target, interleaved) : b,
                       update.scale};
  }
}

}  // namespace

AdapterViews view_updates(std::span<const Update> updates, const AdapterConfig& config, const ModelSpec& model,
                          Notes& notes, const std::function<TensorView(const AdapterTensor&)>& view_of) {
  AdapterViews views;
  for (const Update& update : updates) {
    const Module& module = update.module;
    const std::optional<MatrixShape> shape = model.shape_of(module);
    if (!shape) for_another_model(*update.a, text("the model has no {}", describe(module)));
    const int experts = model.count_of(module.target);
    if (update.fused) check_sizes(update, *shape, experts);
    const FusedLayout layout = update.fused ? fused_layout(update, updates, config, model, notes) : FusedLayout();
    const Stacks stored{update.a->oriented(view_of(*update.a)), update.b->oriented(view_of(*update.b))};
    const Stacks stacks = update.fused
                              ? unpack(update, stored, layout, experts)
                              : Stacks{as_stack(*update.a, stored.a, experts), as_stack(*update.b, stored.b, experts)};
    if (stacks.a.shape[2] != shape->in || stacks.b.shape[1] != shape->out) {
      misfit(update, stacks.a.shape[2] != shape->in, *shape);
    }
    const bool interleaved = module.with_up && is_interleaved(update, layout, config, model);
    place(update, stacks, module.target, interleaved, views);
    if (module.with_up) place(update, stacks, Target::kUp, interleaved, views);
  }
  return views;
}

}  // namespace moiety::formats
