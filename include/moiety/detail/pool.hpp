// What the Python package needs of a pool beyond its public interface. It is not public.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "moiety/adapter.hpp"

namespace moiety::detail {

/// One of a layer's targets, or of a `Linear`'s outputs.
Target target_named(const AdapterPool& pool, std::string_view name);
/// As `check_finite`, with this pool's names for the targets.
void check_finite_for(const AdapterPool& pool, const Adapter& adapter, Stream stream);

/// An adapter that is checked and lies on the layer's device, but that no call uses yet.
struct StagedAdapter;
std::shared_ptr<StagedAdapter> stage_adapter(AdapterPool& pool, const Adapter& adapter, Stream stream);
/// As `stage_adapter`, to replace `id` by values that the caller has found finite in the layer's dtype. If they have
/// the size and the device of the old ones, only the commit reads them, and writes them in their place.
std::shared_ptr<StagedAdapter> stage_over(AdapterPool& pool, int id, const Adapter& adapter, Stream stream);

struct Commit {
  AdapterPool* pool;
  StagedAdapter* adapter;
  Stream stream;
};
/// Installs all of them under one id, or none of them. Without `id`, it is one that no pool among them has used.
int commit_adapters(std::span<const Commit> commits, std::optional<int> id);

struct AdapterCopy {
  Adapter adapter;
  Tensor storage;
};
/// A loaded adapter as the pool keeps it, in host memory. Loading that again gives the same bits.
AdapterCopy copy_to_host(const AdapterPool& pool, int id, Stream stream);

/// As `load` or `replace`, from tensors on the layer's device, which the caller keeps alive. They may hold NaN.
int follow_adapter(AdapterPool& pool, const Adapter& adapter, std::optional<int> id, Stream stream);
/// Copies followed adapters again, in stream order. It does not wait, and can be captured. Given a call's `expert_ids`
/// [T, k], and perhaps its `adapter_ids` [T], it may leave out what that call does not read.
void refresh_adapters(AdapterPool& pool, std::span<const int> ids, const TensorView& expert_ids,
                      const TensorView& adapter_ids, Stream stream);

/// A tensor of `tokens` elements that all hold `id`, and that lasts for any graph. Throws unless it is loaded or -1.
TensorView repeated_id(const AdapterPool& pool, std::int64_t id, std::int64_t tokens);

/// Says that the caller keeps the pool's layer alive for as long as any graph that captures it.
void leave_graphs_to_caller(AdapterPool& pool);
/// A number for the CUDA graph that `stream` is being captured in, or 0.
std::uint64_t capture_id(Device device, Stream stream);
/// Waits for every stream of the device, and leaves captures valid.
void synchronize_all(Device device);

}  // namespace moiety::detail
