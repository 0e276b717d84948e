#include "layer/checks/backward_checks.hpp"

#include <algorithm>
#include <bitset>

#include "core/short_list.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

void check_factor_gradients(const AdapterRules& rules, int id, int target, const Factors& held, const Lora& wanted) {
  const auto& outputs = rules.output_names;
  const std::string_view name =
      target < std::ssize(outputs) ? std::string_view(outputs[target]) : name_of(static_cast<Target>(target));
  if (held.rank == 0) {
    fail(ErrorCode::kInvalidArgument, "gradients.{0}: adapter {1} does not update {0}", name, id);
  }
  const MatrixShape& matrix = rules.targets[target];
  const auto check = [&](const char* factor, const TensorView& view, bool shared, std::int64_t rows,
                         std::int64_t columns) {
    if (!view.defined()) return;
    const std::int64_t experts = shared && view.shape[0] != matrix.experts ? 1 : matrix.experts;
    check_writable({"gradients", name, factor}, view, Holds::kFloats, rules.device, {experts, rows, columns});
  };
  check("a", wanted.a, held.a_expert_stride == 0, held.rank, matrix.in);
  check("b", wanted.b, held.b_expert_stride == 0, matrix.out, held.rank);
}

// Two results in one place would overwrite each other. The one exception is the A of gate and up, whose sum it gets.
// Where one shrink serves both, that sum is all that a back end has.
void check_shared_views(const AdapterRules& rules, int id, const SlotEntries& held, const Adapter& wanted) {
  ShortList<const TensorView*, 2 * kTargets> views;
  for (int target = 0; target < kTargets; ++target) {
    const Lora& lora = wanted.targets[target];
    const auto as_target = static_cast<Target>(target);
    const bool is_up = rules.output_names.empty() && (as_target == Target::kUp || as_target == Target::kSharedUp);
    const bool with_gate = is_up && lora.a == wanted.targets[target - 1].a;
    if (is_up && !with_gate && held[target].rank > 0 && shrinks_once(held[target - 1], held[target])) {
      fail(ErrorCode::kInvalidArgument, "gradients.{}.a: adapter {} shares this A with its gate, so give both one view",
           name_of(as_target), id);
    }
    if (lora.a.defined() && !with_gate) views.push_back(&lora.a);
    if (lora.b.defined()) views.push_back(&lora.b);
  }
  const auto address = [](const TensorView* view) { return view->data; };
  std::ranges::sort(views, {}, address);
  if (std::ranges::adjacent_find(views, {}, address) != views.end()) {
    fail(ErrorCode::kInvalidArgument, "gradients: two of adapter {}'s start at the same address", id);
  }
}

}  // namespace

void check_saved_memory(Workspace memory, std::size_t needed, std::int64_t tokens, Workspace workspace) {
  constexpr std::uintptr_t kAlignment = 16;
  const std::size_t given = memory.data == nullptr ? 0 : memory.bytes;
  if (given < needed) {
    fail(ErrorCode::kInvalidArgument, "saved: {} tokens need {} bytes, got {}; see saved_bytes", tokens, needed, given);
  }
  if (needed > 0 && reinterpret_cast<std::uintptr_t>(memory.data) % kAlignment != 0) {
    fail(ErrorCode::kInvalidArgument, "saved: its address {} is not a multiple of {}", memory.data, kAlignment);
  }
  const auto first = reinterpret_cast<std::uintptr_t>(memory.data);
  const auto second = reinterpret_cast<std::uintptr_t>(workspace.data);
  if (std::max(first, second) < std::min(first + needed, second + workspace.bytes)) {
    fail(ErrorCode::kInvalidArgument, "workspace: it overlaps the saved memory");
  }
}

void check_input_survives(const TensorView& input, const TensorView& output) {
  if (!may_overlap(input, output)) return;
  fail(ErrorCode::kInvalidArgument, "output: it overlaps input, which the backward will read");
}

void check_result(const char* name, const TensorView& result, Device device, Shape shape,
                  std::initializer_list<const TensorView*> others) {
  if (!result.defined()) return;
  check_writable(name, result, Holds::kFloats, device, shape);
  const auto overlaps = [&](const TensorView* other) { return other->defined() && may_overlap(result, *other); };
  if (std::ranges::any_of(others, overlaps)) {
    fail(ErrorCode::kInvalidArgument, "{}: it overlaps another tensor of this call", name);
  }
}

void check_gradient_has_tensor(const char* name, const TensorView& gradient, bool has, const char* of) {
  if (gradient.defined() && !has) fail(ErrorCode::kInvalidArgument, "{}: this call has no {}", name, of);
}

void check_results(const Batch& batch, const Gradients& gradients) {
  const Device device = batch.input.device;
  const std::int64_t tokens = batch.input.shape[0];
  check_gradient_has_tensor("shared_weights_gradient", gradients.shared_weights, batch.shared_weights.defined(),
                            "shared_weights");
  check_result("input_gradient", gradients.input, device, {tokens, batch.input.shape[1]},
               {&batch.input, &batch.routing.weights, &batch.shared_weights, &gradients.output});
  check_result("expert_weights_gradient", gradients.routing_weights, device, {tokens, batch.routing.ids.shape[1]},
               {&batch.input, &batch.routing.weights, &batch.shared_weights, &gradients.output, &gradients.input});
  check_result("shared_weights_gradient", gradients.shared_weights, device, {tokens},
               {&batch.input, &batch.routing.weights, &batch.shared_weights, &gradients.output, &gradients.input,
                &gradients.routing_weights});
}

void check_adapter_gradients(const AdapterPool::Impl& pool, std::span<const AdapterGradients> adapters) {
  std::bitset<kMaxAdapters> seen;
  for (const auto& [id, wanted] : adapters) {
    const std::optional<int> slot = pool.slot_of(id);
    if (!slot) fail(ErrorCode::kInvalidArgument, "gradients: no adapter is loaded with id {}", id);
    if (seen[*slot]) fail(ErrorCode::kInvalidArgument, "gradients: adapter {} is given twice", id);
    seen[*slot] = true;
    for (int target = 0; target < kTargets; ++target) {
      if (!wanted.targets[target].defined()) continue;
      check_factor_gradients(pool.rules(), id, target, pool.entries(*slot)[target], wanted.targets[target]);
    }
    check_shared_views(pool.rules(), id, pool.entries(*slot), wanted);
  }
}

}  // namespace moiety
