// Gathers a layer's part of an adapter into the stacks that a pool takes.
#include <algorithm>
#include <cstring>

#include "core/runtime.hpp"
#include "formats/model/layer_spec.hpp"
#include "formats/peft/adapter_fingerprint.hpp"
#include "formats/peft/adapter_notes.hpp"
#include "formats/peft/adapter_views.hpp"

namespace moiety::formats {
namespace {

using Views = std::vector<TensorView>;

// Of an A [r, in] and a B [out, r].
struct FactorWindows {
  Window a;
  Window b;
};

// The part of an expert's factors that the layer holds. Fully sharded adapters are also cut along the LoRA rank. All
// experts are padded to the `greatest` rank among them, so that is cut, and an expert's share may be short or empty.
FactorWindows factor_windows(const LayerSpec& spec, Target target, const Window& matrix, std::int64_t rank,
                             std::int64_t greatest) {
  FactorWindows windows{{Selection::all(rank), matrix.columns}, {matrix.rows, Selection::all(rank)}};
  if (target == Target::kDown) windows.b.rows.range = spec.slices.factors.of(matrix.rows.size());
  if (target == Target::kGate || target == Target::kUp) {
    const Range held = spec.slices.factors.of(greatest);
    windows.a.rows.range = {std::min(held.begin, rank), std::min(held.end(), rank) - std::min(held.begin, rank)};
  }
  return windows;
}

class Gatherer {
 public:
  Gatherer(const LayerSpec& spec, std::vector<Tensor>& storage) : spec_(spec), storage_(storage) {}

  Lora gather(Target target, std::span<const ExpertViews> all) {
    const std::vector<int> local_experts = spec_.experts_of(target);
    const auto is_adapted = [](const ExpertViews& expert) { return expert.a.defined(); };
    if (all.empty() || std::ranges::none_of(local_experts, [&](int expert) { return is_adapted(all[expert]); })) {
      return {};
    }
    const double scale = std::ranges::find_if(all, is_adapted)->scale;
    const bool one_scale =
        std::ranges::all_of(all, [&](const auto& it) { return !is_adapted(it) || it.scale == scale; });
    std::int64_t greatest = 0;
    for (const int expert : local_experts) greatest = std::max(greatest, all[expert].a.shape[0]);
    const std::vector<Window> matrices = spec_.windows_of(target);
    Views as(local_experts.size());
    Views bs(local_experts.size());
    for (std::size_t i = 0; i < local_experts.size(); ++i) {
      const ExpertViews& expert = all[local_experts[i]];
      if (!is_adapted(expert)) continue;
      const FactorWindows windows = factor_windows(spec_, target, matrices[i], expert.a.shape[0], greatest);
      as[i] = window_of(expert.a, windows.a, passing_).in_memory(passing_);
      bs[i] = window_of(expert.b, windows.b, passing_).in_memory(passing_);
    }
    // An expert that is not adapted needs an update of zero. One factor of zeros does that, so the other stays shared.
    const bool complete = std::ranges::all_of(as, &TensorView::defined);
    const bool shared_a = is_shared(as);
    if (as != last_as_) last_a_ = stack(shared_a ? first_of(as) : as, {});
    last_as_ = std::move(as);
    if (one_scale) {
      const bool shared_b = is_shared(bs) && (complete || !shared_a);
      return {last_a_, stack(shared_b ? first_of(bs) : bs, {}), static_cast<float>(scale)};
    }
    // A target has one scale in the pool, so scales that differ between experts are multiplied into B.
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

  const LayerSpec& spec_;
  std::vector<Tensor>& storage_;
  std::vector<Tensor> passing_;  // temporary copies of windows
  // Up is gathered right after gate. If they share their A, up reuses gate's stack, so the kernels shrink only once.
  Views last_as_;
  TensorView last_a_;
};

// An adapter with nothing for this layer must still be one for this model.
void check_other_layers(StoredAdapter& stored) {
  Notes unused_notes;
  for (const auto& [layer, tensors] : stored.blocks()) {
    try {
      stored.updates(layer, unused_notes);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::kUnsupported) throw;  // what another layer would refuse does not change this one
    }
  }
}

// A caller may load several adapters, and show their notes together.
std::vector<std::string> with_origin(const StoredAdapter& stored, const Notes& notes) {
  std::vector<std::string> named;
  for (const std::string& note : notes)
    named.push_back(printable(text("{}: {}", stored.folder().path().string(), note)));
  return named;
}

// The layer's part of each factor as a view. That works only if its experts are consecutive, and its slice is a range.
std::optional<Lora> part_in_place(const Lora& whole, const LayerSpec& spec, Target target) {
  const std::vector<int> experts = spec.experts_of(target);
  const Window matrix = spec.windows_of(target).front();
  const auto is_gap = [](int expert, int next) { return next != expert + 1; };
  if (!matrix.is_range() || std::ranges::adjacent_find(experts, is_gap) != experts.end()) return std::nullopt;
  const auto part = [&](const TensorView& factor, const Window& window) {
    return (factor.shape[0] == 1 ? factor : factor.slice(0, experts.front(), std::ssize(experts)))
        .slice(1, window.rows.range.begin, window.rows.size())
        .slice(2, window.columns.range.begin, window.columns.size());
  };
  const FactorWindows windows = factor_windows(spec, target, matrix, whole.a.shape[1], whole.a.shape[1]);
  return Lora{part(whole.a, windows.a), part(whole.b, windows.b), whole.scale};
}

// Factors that the host can read. One that is asked for twice is copied once, so gate and up still share it.
class HostFactors {
 public:
  explicit HostFactors(Stream stream) : stream_(stream) {}

  std::vector<ExpertViews> views_of(const Lora& lora, int experts) {
    const TensorView a = on_host(lora.a);
    const TensorView b = on_host(lora.b);
    std::vector<ExpertViews> views(experts);
    for (int expert = 0; expert < experts; ++expert) {
      views[expert] = {a.select(0, expert % a.shape[0]), b.select(0, expert % b.shape[0]), lora.scale};
    }
    return views;
  }

 private:
  TensorView on_host(const TensorView& factor) {
    if (factor.device.kind == DeviceKind::kCpu) return factor;
    const TensorView source = factor.strides[0] == 0 ? factor.slice(0, 0, 1) : factor;
    const auto known = std::ranges::find(copies_, source, &Copy::source);
    if (known != copies_.end()) return known->tensor;
    copies_.push_back({source, Tensor(source.dtype, {}, std::span(source.shape).first(source.ndim))});
    copy(copies_.back().tensor, source, stream_);
    return copies_.back().tensor;
  }

  struct Copy {
    TensorView source;
    Tensor tensor;
  };
  Stream stream_;
  std::vector<Copy> copies_;
};

}  // namespace

std::shared_ptr<StoredAdapter> open_adapter(const std::filesystem::path& folder, const ModelSpec& model,
                                            const AdapterLayout& layout) {
  auto stored = std::make_shared<StoredAdapter>(folder, model, layout);
  stored->check_whole();
  return stored;
}

std::vector<std::string> notes_on_whole(StoredAdapter& stored) {
  Notes notes;
  note_doubts(stored, notes);
  return with_origin(stored, notes);
}

LoadedFactors load_adapter(const std::filesystem::path& folder, const LayerSpec& spec, const AdapterLayout& layout,
                           std::optional<int> hashing_threads) {
  const std::shared_ptr<StoredAdapter> stored = open_adapter(folder, spec.model, layout);
  LoadedFactors loaded = read_layer_of(*stored, spec, hashing_threads);
  if (!stored->blocks().contains(spec.index)) {
    check_other_layers(*stored);
    loaded.notes = with_origin(
        *stored, {text("it has nothing for the MoE block of layer {}, and leaves it as it is", spec.index)});
  }
  std::ranges::move(notes_on_whole(*stored), std::back_inserter(loaded.notes));
  return loaded;
}

LoadedFactors read_layer_of(StoredAdapter& stored, const LayerSpec& spec, std::optional<int> hashing_threads) {
  if (!stored.blocks().contains(spec.index)) return {};
  Notes notes;
  // A factor that experts share is read once, so that they have the same view of it.
  std::map<const AdapterTensor*, Tensor> values;
  const auto read = [&](const AdapterTensor& tensor) {
    if (!values.contains(&tensor)) values.emplace(&tensor, tensor.read());
    return values.at(&tensor).view();
  };
  const AdapterViews views = view_updates(stored.updates(spec.index, notes), stored.config(), spec.model, notes, read);
  stored.folder().check_unchanged();

  LoadedFactors loaded{.notes = with_origin(stored, notes)};
  if (hashing_threads) loaded.fingerprint = fingerprint_of(views, *hashing_threads);
  Gatherer gatherer(spec, loaded.storage);
  for (int index = 0; index < kTargets; ++index) {
    const auto target = static_cast<Target>(index);
    Lora& lora = loaded.adapter[target] = gatherer.gather(target, views[index]);
    if (target == Target::kRouter && lora.defined() && !spec.router_input_scale.empty()) {
      lora.a = loaded.storage.emplace_back(for_layers_input(lora.a, spec));
    }
    if (!lora.defined() || !host_runtime().find_non_finite(std::array{lora.a, lora.b}, spec.dtype, {})) continue;
    check_values(stored.blocks().at(spec.index), spec.dtype);  // reads all parts, to name the tensor
    bad_file(stored.config().file(), "with its scale, the lora_B of {} is not finite as {}", name_of(target),
             name_of(spec.dtype));
  }
  return loaded;
}

std::array<std::int64_t, 3> whole_shape(const LayerSpec& spec, Target target) {
  const std::optional<MatrixShape> shape = spec.model.shape_of({target});
  if (!shape) return {};
  return {spec.model.count_of(target), shape->out, shape->in};
}

LoadedFactors part_of(const Adapter& whole, const LayerSpec& spec, Stream stream) {
  LoadedFactors part;
  HostFactors host(stream);
  Gatherer gatherer(spec, part.storage);
  for (int index = 0; index < kTargets; ++index) {
    const auto target = static_cast<Target>(index);
    if (!whole[target].defined()) continue;
    const std::optional<Lora> views = part_in_place(whole[target], spec, target);
    part.adapter[target] =
        views ? *views : gatherer.gather(target, host.views_of(whole[target], spec.model.count_of(target)));
  }
  return part;
}

}  // namespace moiety::formats
