// Gathers an adapter's views into the stacks that a pool takes.
#include <algorithm>
#include <cstring>

#include "core/runtime.hpp"
#include "formats/adapter_views.hpp"
#include "formats/formats.hpp"

namespace moiety::formats {
namespace {

using Views = std::vector<TensorView>;

class Gatherer {
 public:
  explicit Gatherer(std::vector<Tensor>& storage) : storage_(storage) {}

  Lora gather(std::span<const ExpertViews> all, std::span<const int> local_experts) {
    const auto is_adapted = [](const ExpertViews& expert) { return expert.a.defined(); };
    if (all.empty() || std::ranges::none_of(local_experts, [&](int expert) { return is_adapted(all[expert]); })) {
      return {};
    }
    const double scale = std::ranges::find_if(all, is_adapted)->scale;
    const bool one_scale =
        std::ranges::all_of(all, [&](const auto& it) { return !is_adapted(it) || it.scale == scale; });
    Views as;
    Views bs;
    for (const int expert : local_experts) {
      as.push_back(all[expert].a);
      bs.push_back(all[expert].b);
    }
    // An expert that is left alone needs only one factor of zeros, so the other can stay shared.
    const bool complete = std::ranges::all_of(as, &TensorView::defined);
    const bool shared_a = is_shared(as);
    if (as != last_as_) last_a_ = stack(shared_a ? first_of(as) : as, {});
    last_as_ = std::move(as);
    if (one_scale) {
      const bool shared_b = is_shared(bs) && (complete || !shared_a);
      return {last_a_, stack(shared_b ? first_of(bs) : bs, {}), static_cast<float>(scale)};
    }
    const TensorView b = stack(bs, DType::kF32);
    for (std::int64_t i = 0; i < b.shape[0]; ++i) {
      for (float& value : std::span(static_cast<float*>(b.select(0, i).data), b.strides[0])) {
        value *= static_cast<float>(all[local_experts[i]].scale);
      }
    }
    return {last_a_, b, 1};
  }

 private:
  static Views first_of(const Views& views) { return {*std::ranges::find_if(views, &TensorView::defined)}; }

  static bool is_shared(const Views& views) {
    const TensorView first = first_of(views)[0];
    return std::ranges::all_of(views, [&](const TensorView& view) { return !view.defined() || view == first; });
  }

  // Pads with zeros to the greatest rank. Without a dtype, it keeps theirs if they have one.
  TensorView stack(const Views& views, std::optional<DType> dtype) {
    std::int64_t rows = 0;
    std::int64_t columns = 0;
    for (const TensorView& view : views) {
      if (!view.defined()) continue;
      rows = std::max(rows, view.shape[0]);
      columns = std::max(columns, view.shape[1]);
      dtype = dtype.value_or(view.dtype) == view.dtype ? view.dtype : DType::kF32;
    }
    const Tensor& result = storage_.emplace_back(Tensor(*dtype, {}, {std::ssize(views), rows, columns}));
    std::memset(result.view().data, 0, result.bytes());
    std::vector<Transfer> transfers;
    for (std::int64_t i = 0; i < std::ssize(views); ++i) {
      const TensorView& view = views[i];
      if (!view.defined()) continue;
      transfers.push_back({result.view().select(0, i).slice(0, 0, view.shape[0]).slice(1, 0, view.shape[1]), view});
    }
    host_runtime().copy(transfers, {});
    return result;
  }

  std::vector<Tensor>& storage_;
  // Up follows gate, and takes its stack of A if it has the same views.
  Views last_as_;
  TensorView last_a_;
};

// An adapter with nothing for this layer must still be one for this model.
void check_other_layers(StoredAdapter& stored, const ModelSpec& model, const AdapterLayout& layout) {
  std::set<std::string> unused_notes;
  for (const auto& [layer, tensors] : stored.blocks()) {
    try {
      view_updates(stored.updates(layer, unused_notes), stored.config(), model, layout, unused_notes);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnsupported) throw;  // what another layer would refuse does not change this one
    }
  }
}

}  // namespace

LoadedFactors load_adapter(const std::filesystem::path& folder, const LayerSpec& spec, const AdapterLayout& layout) {
  StoredAdapter stored(folder, &spec.model);
  stored.check_whole();
  const std::string origin =
      printable(folder.string()) + ": ";  // a caller may load several, and show their notes together
  if (!stored.blocks().contains(spec.index)) {
    check_other_layers(stored, spec.model, layout);
    return {
        .notes = {origin + text("it has nothing for the MoE block of layer {}, and leaves it as it is", spec.index)}};
  }
  std::set<std::string> notes;
  const AdapterViews views =
      view_updates(stored.updates(spec.index, notes), stored.config(), spec.model, layout, notes);
  check_values(stored.blocks().at(spec.index), spec.dtype);

  LoadedFactors loaded;
  for (const std::string& note : notes) loaded.notes.push_back(origin + note);
  Gatherer gatherer(loaded.storage);
  for (int index = 0; index < kTargets; ++index) {
    const auto target = static_cast<Target>(index);
    const Lora& lora = loaded.adapter[target] = gatherer.gather(views[index], spec.experts_of(target));
    if (lora.defined() && lora.b.dtype == DType::kF32 && host_runtime().find_non_finite({&lora.b, 1}, spec.dtype, {})) {
      bad_file(stored.config().file(), "with its scale, the lora_B of {} is not finite as {}", name_of(target),
               name_of(spec.dtype));
    }
  }
  return loaded;
}

}  // namespace moiety::formats
