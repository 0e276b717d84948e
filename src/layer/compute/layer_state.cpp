#include "layer/compute/layer_state.hpp"

#include "core/text.hpp"
#include "core/threads.hpp"
#include "moiety/communicator.hpp"

namespace moiety {
namespace {

std::atomic<std::uint64_t> layers_made = 0;

}  // namespace

LayerState::LayerState(const AdapterRules& rules, const Options& options)
    : identity(++layers_made),
      threads(options.threads > 0 ? options.threads : cpu::usable_threads()),
      max_sms(options.max_sms),
      max_workspace_bytes(options.max_workspace_bytes),
      forwards(rules.device),
      pool(rules, options.max_adapters, threads, forwards),
      adapter_group(pool.rules().sharding.divides() ? options.adapter_group : nullptr),
      faults_(runtime_of(device()).make_fault_flags()) {
  if (adapter_group != nullptr && adapter_group->device() != device()) {
    fail(ErrorCode::kInvalidArgument, "adapter_group: it is on {} and the layer on {}", adapter_group->device().name(),
         device().name());
  }
}

// It waits for the layer's kernels, since the caller may now free the weights, and another layer may reuse the fault
// flags.
LayerState::~LayerState() {
  try {
    forwards.drain();
  } catch (const Error&) {
    // The device has failed or the process is ending, so nothing runs there.
  }
}

std::uint32_t LayerState::take_faults(Stream stream) {
  const Runtime& runtime = runtime_of(device());
  if (runtime.is_capturing(stream)) {
    fail(ErrorCode::kInvalidArgument, "take_faults waits for the stream, which a CUDA graph's capture forbids");
  }
  runtime.synchronize(stream);
  if (pool.holdings != nullptr) {
    pool.holdings->peers().check();
    const std::string spoiled = pool.holdings->peers().take_spoiled();
    if (!spoiled.empty()) fail(ErrorCode::kInvalidArgument, "{}", spoiled);
  }
  return faults_->take();
}

void LayerState::check_unchanged_since(const detail::ForwardStamp& stamp) const {
  if (stamp.weight_changes != weight_changes) {
    fail(ErrorCode::kInvalidArgument, "the weights have changed since the forward; run it again");
  }
  if (!pool.still_holds({stamp.pool_changes, stamp.adapters})) {
    fail(ErrorCode::kInvalidArgument, "an adapter has been replaced or unloaded since the forward; run it again");
  }
}

void LayerState::throw_faults() const {
  if (pool.holdings != nullptr) return;
  const std::string fault = take_earlier_fault();
  if (!fault.empty()) fail(ErrorCode::kInvalidArgument, "{}. This call has not run", fault);
}

std::string LayerState::take_earlier_fault() const {
  std::string spoiled = pool.holdings != nullptr ? pool.holdings->peers().take_spoiled() : std::string();
  const std::uint32_t bits = spoiled.empty() && !on_host() ? faults_->take() : 0;
  if (bits == 0) return spoiled;
  std::string found;
  const auto add = [&](Fault fault, std::string_view cause) {
    if ((bits & fault) != 0) found += text("{}{}", found.empty() ? "" : "; and ", cause);
  };
  add(kBadExpertId, "an expert id out of range, whose rows are NaN");
  add(kBadAdapterId,
      "an adapter id that is not loaded or lies past adapter_enabled or adapter_ranks, or a bad "
      "seg_indptr, whose rows are NaN");
  add(kOverCapacity, "more rows than a capacity allows");
  return "an earlier call of this layer on the GPU had " + found;
}

}  // namespace moiety
