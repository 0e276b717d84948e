#include "layer/checks/call_checks.hpp"

#include <limits>

#include "adapters/pool.hpp"
#include "core/arena.hpp"
#include "core/expanded_ids.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "moiety/detail/ids.hpp"

namespace moiety {
namespace {

// Each token's row of the one is its row of the other.
bool same_rows(const TensorView& input, const TensorView& output) {
  const int last = output.ndim - 1;
  return input.data == output.data && size_of(input.dtype) == size_of(output.dtype) &&
         input.elements() == output.elements() && (input.shape[0] == 1 || input.strides[0] == output.strides[0]) &&
         (input.shape[1] == 1 || input.strides[1] == output.strides[last]);
}

void check_segments(const Strided& seg_indptr, std::int64_t tokens) {
  std::int64_t previous = 0;
  for (std::int64_t i = 0; i < seg_indptr.rows; ++i) {
    const std::int64_t start = seg_indptr.index(i);
    if (start < previous || start > tokens) {
      fail(ErrorCode::kInvalidArgument,
           "seg_indptr: entry {} is {}; expected {} to {}, as entries cannot fall or pass the number of tokens", i,
           start, previous, tokens);
    }
    previous = start;
  }
}

void check_slab_counts(const Strided& counts, int slab_rows) {
  for (std::int64_t slab = 0; slab < counts.rows; ++slab) {
    if (fits_slab(counts.index(slab), slab_rows)) continue;
    fail(ErrorCode::kInvalidArgument, "slab_counts: entry {} is {}; expected 0 to the capacity, {}", slab,
         counts.index(slab), slab_rows);
  }
}

[[noreturn]] void refuse_map_entry(const ExpertLookup& experts, std::int64_t id) {
  fail(ErrorCode::kInvalidArgument, "expert_map: entry {} is {}; expected -1 to {}", id, experts.map.index(id),
       experts.local_experts - 1);
}

[[noreturn]] void refuse_adapter_id(bool by_request, std::string_view owner, std::int64_t id, int slots) {
  fail(ErrorCode::kInvalidArgument, "{}: {} has adapter id {}, but {}", by_request ? "req_to_lora" : "adapter ids",
       owner, id, slots == 0 ? "the layer was made with max_adapters = 0" : "no adapter is loaded with that id");
}

bool holds_ids(const TensorView& view, int ndim) {
  return view.ndim == ndim && (view.dtype == DType::kI32 || view.dtype == DType::kI64);
}

}  // namespace

CallChecks::CallChecks(const TensorView& input, Device device, std::int64_t hidden, const ExpertsConfig& config,
                       Holds holds)
    : input_(input), config_(config) {
  check_tensor("input", input, holds, device, {kAnySize, hidden});
  check_tokens(tokens(), config.top_k);
}

void CallChecks::output(const TensorView& output) const {
  const std::int64_t hidden = input_.shape[1];
  if (config_.no_combine) {
    check_writable("output", output, Holds::kFloats, input_.device, {tokens(), config_.top_k, hidden});
  } else {
    check_writable("output", output, Holds::kFloats, input_.device, {tokens(), hidden});
  }
  if (!same_rows(input_, output) && may_overlap(input_, output)) {
    fail(ErrorCode::kInvalidArgument, "output: it overlaps input; it must be the same view, or separate memory");
  }
}

void CallChecks::output_gradient(const TensorView& gradient) const {
  const std::int64_t hidden = input_.shape[1];
  if (config_.no_combine) {
    check_tensor("output_gradient", gradient, Holds::kFloats, input_.device, {tokens(), config_.top_k, hidden});
  } else {
    check_tensor("output_gradient", gradient, Holds::kFloats, input_.device, {tokens(), hidden});
  }
}

void CallChecks::routing(const char* name, const Routing& routing) const {
  check_tensor({name, "ids"}, routing.ids, Holds::kIds, input_.device, {tokens(), config_.top_k});
  check_tensor({name, "weights"}, routing.weights, Holds::kFloats, input_.device, {tokens(), config_.top_k});
}

void CallChecks::record(const Routing& record) const {
  if (record.ids.defined()) {
    check_writable("record.ids", record.ids, Holds::kIds, input_.device, {tokens(), config_.top_k});
  }
  if (record.weights.defined()) {
    check_writable("record.weights", record.weights, Holds::kFloats, input_.device, {tokens(), config_.top_k});
  }
}

void CallChecks::adapters(const AdapterChoice& choice) const {
  const Device device = input_.device;
  check_optional("adapter ids", choice.ids, Holds::kIds, device, {tokens()});
  check_optional("adapter_enabled", choice.enabled, Holds::kIds, device, {kAnySize});
  check_optional("adapter_ranks", choice.ranks, Holds::kIds, device, {kAnySize});
  if (!choice.seg_indptr.defined() && !choice.req_to_lora.defined()) return;
  if (choice.ids.defined()) {
    fail(ErrorCode::kInvalidArgument, "adapter ids: give them, or seg_indptr and req_to_lora, but not both");
  }
  check_tensor("req_to_lora", choice.req_to_lora, Holds::kIds, device, {kAnySize});
  check_tensor("seg_indptr", choice.seg_indptr, Holds::kIds, device, {choice.req_to_lora.shape[0] + 1});
}

void CallChecks::slabs(const Batch& batch, std::int64_t experts) const {
  check_tensor("slab_counts", batch.slab_counts, Holds::kIds, input_.device, {experts});
  if (batch.routing.ids.defined() || batch.routing.weights.defined() || batch.expert_map.defined()) {
    fail(ErrorCode::kInvalidArgument,
         "slab_counts: slabs name their experts, so they take no routing and no expert_map");
  }
  if (config_.no_combine)
    fail(ErrorCode::kInvalidArgument,
         "slab_counts: a slab's row has only one term, so make the experts without no_combine");
  if (tokens() % experts != 0) {
    fail(ErrorCode::kInvalidArgument, "input: its {} rows are not {} equal slabs, one for each expert", tokens(),
         experts);
  }
}

void check_tokens(std::int64_t tokens, int top_k) {
  // Back ends number a batch's pairs, the shared expert's included, in 32 bits.
  check_range("the number of tokens", tokens, 0, std::numeric_limits<std::int32_t>::max() / (top_k + 1));
}

void check_expert_ids(const char* name, const ExpertLookup& experts, int top_k) {
  check_slab_counts(experts.slab_counts, experts.slab_rows);
  for (std::int64_t token = 0; token < experts.ids.rows; ++token) {
    for (int choice = 0; choice < top_k; ++choice) {
      const std::int64_t id = experts.ids.index(token, choice);
      if (experts.local(id) != kInvalid) continue;
      if (id >= 0 && id < experts.map.rows) refuse_map_entry(experts, id);
      fail(ErrorCode::kInvalidArgument, "{}.ids: token {} has expert id {}; expected -1 to {}", name, token, id,
           (experts.map ? experts.map.rows : experts.local_experts) - 1);
    }
  }
}

void check_adapter_ids(const SlotLookup& slots, std::int64_t tokens, const ExpertLookup& experts) {
  check_segments(slots.seg_indptr, tokens);
  if (!slots.any()) return;
  for (std::int64_t token = 0; token < tokens; ++token) {
    if (slots.slot_of(token) != kInvalid || (experts.slab_counts && experts.expert_of(token, 0) == kNone)) continue;
    const std::int64_t id = slots.id_of(token);
    if (slots.pool.slot_of(id) != kInvalid) {
      fail(ErrorCode::kInvalidArgument,
           "adapter_enabled and adapter_ranks: they are indexed by id, and have no entry for token {}'s id, {}", token,
           id);
    }
    refuse_adapter_id(!slots.ids, text("token {}", token), id, slots.pool.slots);
  }
}

void detail::check_host_adapter_ids(const AdapterPool& pool, const TensorView& ids, bool by_request) {
  if (!holds_ids(ids, 1)) return;
  const Strided values(ids);
  if (const std::optional<std::int64_t> bad = pool.impl().find_unloaded(values)) {
    refuse_adapter_id(by_request, text("{} {}", by_request ? "request" : "token", *bad), values.index(*bad),
                      pool.capacity());
  }
}

void detail::check_host_segments(const TensorView& seg_indptr, std::int64_t tokens) {
  if (holds_ids(seg_indptr, 1)) check_segments(Strided(seg_indptr), tokens);
}

void detail::check_host_expert_ids(const char* routing, const TensorView& ids, std::int64_t experts) {
  if (!holds_ids(ids, 2)) return;
  check_expert_ids(routing, {{.routing = {.ids = ids}}, experts}, static_cast<int>(ids.shape[1]));
}

void detail::check_host_expert_map(const TensorView& map, std::int64_t local_experts) {
  if (!holds_ids(map, 1)) return;
  const ExpertLookup experts({.expert_map = map}, local_experts);
  for (std::int64_t id = 0; id < map.shape[0]; ++id) {
    if (experts.local(id) == kInvalid) refuse_map_entry(experts, id);
  }
}

void detail::check_host_slab_counts(const TensorView& counts, std::int64_t slab_rows) {
  if (holds_ids(counts, 1)) check_slab_counts(Strided(counts), static_cast<int>(slab_rows));
}

std::size_t with_room_to_align(std::size_t needed) { return needed == 0 ? 0 : needed + Arena::kAlignment; }

Workspace align_workspace(Workspace workspace, std::size_t needed, std::int64_t tokens, const char* sized_by) {
  if (needed == 0) return {};
  const std::size_t given = workspace.data == nullptr ? 0 : workspace.bytes;
  if (given < with_room_to_align(needed)) {
    fail(ErrorCode::kInvalidArgument, "workspace: {} tokens need {} bytes, got {}; see {}", tokens,
         with_room_to_align(needed), given, sized_by);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(workspace.data);
  const std::size_t skipped = round_up(address, Arena::kAlignment) - address;
  return {static_cast<std::byte*>(workspace.data) + skipped, needed};
}

}  // namespace moiety
