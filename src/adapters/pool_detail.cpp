#include <algorithm>

#include "adapters/follow.hpp"
#include "adapters/pool.hpp"
#include "core/tensor_checks.hpp"
#include "core/text.hpp"
#include "moiety/detail/names.hpp"

namespace moiety::detail {

Target target_named(const AdapterPool& pool, std::string_view name) {
  const std::vector<std::string>& outputs = pool.impl().rules().output_names;
  if (outputs.empty()) return parse_enum<Target>("an adapter's target", name);
  const auto found = std::ranges::find(outputs, name);
  if (found != outputs.end()) return static_cast<Target>(found - outputs.begin());
  std::string known;
  for (const std::string& output : outputs) known += (known.empty() ? "" : ", ") + output;
  fail(ErrorCode::kInvalidArgument, "an adapter's target: expected one of the outputs {}, got '{}'", known, name);
}

void check_finite_for(const AdapterPool& pool, const Adapter& adapter, Stream stream) {
  check_finite_as(DType::kF32, adapter, pool.impl().rules().output_names, stream);
}

std::shared_ptr<StagedAdapter> stage_adapter(AdapterPool& pool, const Adapter& adapter, Stream stream) {
  return std::make_shared<StagedAdapter>(
      pool.impl().together(stream, [&] { return pool.impl().stage(adapter, stream); }));
}

std::shared_ptr<StagedAdapter> stage_over(AdapterPool& pool, int id, const Adapter& adapter, Stream stream) {
  return std::make_shared<StagedAdapter>(
      pool.impl().together(stream, [&] { return pool.impl().stage_over(id, adapter, stream); }));
}

int commit_adapters(std::span<const Commit> commits, std::optional<int> id) {
  for (const Commit& commit : commits) {
    if (commit.adapter->pool == &commit.pool->impl()) continue;
    fail(ErrorCode::kInvalidArgument, "adapter: it was staged for another layer, or is already committed");
  }
  const auto commit_all = [&] { return AdapterPool::Impl::commit(commits, id); };
  const int committed =
      commits.empty() ? commit_all() : commits[0].pool->impl().together(commits[0].stream, commit_all);
  for (const Commit& commit : commits) *commit.adapter = {};  // frees what they replaced
  return committed;
}

AdapterCopy copy_to_host(const AdapterPool& pool, int id, Stream stream) {
  return pool.impl().copy_to_host(id, stream);
}

int follow_adapter(AdapterPool& pool, const Adapter& adapter, std::optional<int> id, Stream stream) {
  return pool.impl().together(stream, [&] { return pool.impl().follow(id, adapter, stream); });
}

void refresh_adapters(AdapterPool& handle, std::span<const int> ids, const TensorView& expert_ids,
                      const TensorView& adapter_ids, Stream stream) {
  const AdapterPool::Impl& pool = handle.impl();
  const Device device = pool.rules().device;
  check_optional("expert_ids", expert_ids, Holds::kIds, device, {kAnySize, kAnySize});
  check_optional("adapter_ids", adapter_ids, Holds::kIds, device, {expert_ids.shape[0]});
  Refresh refresh{.pool = pool.directory(),
                  .followed = pool.followed(),
                  .dtype = pool.rules().dtype,
                  .expert_ids = Strided(expert_ids),
                  .adapter_ids = Strided(adapter_ids),
                  .top_k = static_cast<int>(expert_ids.shape[1])};
  const SwapLock::Reading no_swaps(pool.forwards(), stream);
  for (; !ids.empty(); ids = ids.subspan(refresh.count)) {
    refresh.count = std::min(static_cast<int>(ids.size()), Refresh::kMostIds);
    std::ranges::copy(ids.first(refresh.count), refresh.ids);
    device.kind == DeviceKind::kCuda ? refresh_on_gpu(refresh, device, stream) : refresh_on_host(refresh, pool.threads);
  }
}

TensorView repeated_id(const AdapterPool& pool, std::int64_t id, std::int64_t tokens) {
  if (id != kNone && !pool.impl().holds(id)) {
    fail(ErrorCode::kInvalidArgument, "adapter_ids: no adapter with id {} is loaded", id);
  }
  TensorView view = constant_id(pool.impl().rules().device, static_cast<int>(id));
  view.shape[0] = tokens;
  view.strides[0] = 0;
  return view;
}

void leave_graphs_to_caller(AdapterPool& pool) { pool.impl().forwards().owner.reset(); }
std::uint64_t capture_id(Device device, Stream stream) { return runtime_of(device).capture_id(stream); }
void synchronize_all(Device device) { runtime_of(device).synchronize_all(); }

}  // namespace moiety::detail
