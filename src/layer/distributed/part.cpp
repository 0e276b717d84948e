#include "layer/distributed/part.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/fingerprint.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "formats/model/layer_spec.hpp"
#include "layer/compute/layer_rules.hpp"
#include "moiety/communicator.hpp"

namespace moiety {
namespace {

// A slice of quantised weights must begin where the GPU's kernels can change scales: at a multiple of 32 inputs, or of
// 128 with FP8 activations.
constexpr std::int64_t kSliceUnit = 32;
constexpr std::int64_t kFp8SliceUnit = 128;

Cut cut_of(std::string_view name, const Shard& shard, const Options& options) {
  check_range({name, "count"}, shard.count, 1, std::numeric_limits<int>::max());
  check_range({name, "index"}, shard.index, 0, shard.count - 1);
  return {shard.index, shard.count, options.fp8_activations ? kFp8SliceUnit : kSliceUnit};
}

}  // namespace

formats::Slices slices_of(const LayerOptions& options) {
  const formats::Slices slices{.routed = cut_of("shard", options.shard, options),
                               .shared = cut_of("shared_shard", options.shared_shard.value_or(options.shard), options),
                               .factors = factor_cut(options)};
  const Communicator* group = options.adapter_group.get();
  if (group != nullptr && options.shard != Shard{group->rank(), group->size()}) {
    fail(ErrorCode::kInvalidArgument, "adapter_group: this is its rank {} of {}, but the layer holds slice {} of {}",
         group->rank(), group->size(), options.shard.index, options.shard.count);
  }
  return slices;
}

void keep_to_part(LayerWeights& weights, const LayerOptions& options) {
  const formats::Slices slices = slices_of(options);
  const bool some_experts = weights.routed.experts() < weights.router.weight.shape[0];
  if (some_experts && !options.shared_shard && (weights.shared.defined() || weights.latent_out.bias.defined())) {
    fail(ErrorCode::kInvalidArgument,
         "shared_shard: with local_experts, say which slice of the shared expert this part adds, or every part would "
         "add the same. Slice 0 of 1 is all of it");
  }
  if (slices.routed.index > 0) weights.routed.down.bias = {};
  if (slices.shared.index > 0) weights.shared.down.bias = weights.latent_out.bias = {};
}

std::shared_ptr<const AdapterOrigin> origin_of(const formats::LayerSpec* spec, const LayerOptions& options,
                                               std::int64_t experts) {
  AdapterOrigin origin{spec != nullptr ? std::optional(spec->index) : std::nullopt};
  const auto add = [&](const std::string& words) { origin.part += (origin.part.empty() ? "" : ", ") + words; };
  const std::vector<int>& local = options.local_experts;
  if (!local.empty() && !(std::ssize(local) == experts && std::ranges::is_sorted(local))) {
    add("experts");
    for (const int expert : local) origin.part += text(" {}", expert);
  }
  const auto add_cut = [&](std::string_view of, const Cut& cut) {
    if (cut.divides()) add(text("slice {} of {} of {} in units of {}", cut.index, cut.count, of, cut.unit));
  };
  const formats::Slices slices = slices_of(options);
  add_cut("the experts' width", slices.routed);
  add_cut("the shared expert's width", slices.shared);
  add_cut("the adapters", slices.factors);
  // With act-order, the checkpoint decides which channels a slice holds.
  if (spec != nullptr && slices.routed.divides() && !spec->routed_orders.empty()) {
    std::uint64_t hash = 0;
    for (const auto& order : spec->routed_orders) {
      for (const std::int32_t channel : order) hash = hash * 1000003 + channel;
    }
    if (hash != 0) add(text("channels in order {:x}", hash));
  }
  return std::make_shared<const AdapterOrigin>(std::move(origin));
}

HostAdapter part_of(const Adapter& whole, const formats::LayerSpec& spec, const AdapterPool::Impl& pool,
                    Stream stream) {
  AdapterOrigin{.layer = spec.index}.check(whole);
  std::vector<AdaptedMatrix> matrices;
  for (int index = 0; index < kTargets; ++index) {
    const auto target = static_cast<Target>(index);
    const auto [experts, out, in] = formats::whole_shape(spec, target);
    matrices.push_back({target, {experts, out, in}});
  }
  const AdapterRules rules(matrices, pool.rules().dtype, pool.rules().device, pool.rules().max_rank);
  rules.check(whole);
  check_finite_as(rules.dtype, whole, {}, stream);  // so that every rank refuses it, or none
  formats::LoadedFactors part = formats::part_of(whole, spec, stream);
  part.adapter.origin =
      pool.holdings == nullptr ? pool.origin : pool.origin->with_whole(fingerprint_of(whole, pool.threads, stream));
  return {part.adapter, std::move(part.storage)};
}

}  // namespace moiety
