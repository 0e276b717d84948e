#include "layer/context.hpp"

#include <omp.h>

#include <algorithm>

#include "backends/cpu/quota.hpp"
#include "core/text.hpp"
#include "layer/part.hpp"
#include "moiety/communicator.hpp"

namespace moiety {

// OpenMP's default heeds OMP_NUM_THREADS and torch.set_num_threads, but neither a later affinity mask nor a quota.
int usable_threads() { return cpu::threads_within_quota(std::min(omp_get_max_threads(), omp_get_num_procs())); }

Context::Context(const LayerWeights& weights, const Options& options)
    : threads(options.threads > 0 ? options.threads : usable_threads()),
      max_sms(options.max_sms),
      max_workspace_bytes(options.max_workspace_bytes),
      pool(AdapterRules(weights, options.max_rank, factor_cut(options)), options.max_adapters, forwards),
      adapter_group(pool.rules().sharding.divides() ? options.adapter_group : nullptr),
      fault_word_(DType::kI32, device(), {1}) {
  if (adapter_group != nullptr && adapter_group->device() != device()) {
    fail(ErrorCode::kInvalidArgument, "adapter_group: it is on {} and the layer on {}", adapter_group->device().name(),
         device().name());
  }
  runtime_of(device()).fill(faults(), 0, fault_word_.bytes(), {});
  synchronize(device());
}

std::uint32_t Context::take_faults(Stream stream) {
  const Runtime& runtime = runtime_of(device());
  if (runtime.is_capturing(stream)) {
    fail(ErrorCode::kInvalidArgument, "take_faults waits for the stream, which a CUDA graph's capture forbids");
  }
  std::uint32_t bits = 0;
  copy(TensorView::contiguous(&bits, DType::kI32, {}, {1}), fault_word_, stream);
  if (bits != 0) {
    runtime.fill(faults(), 0, fault_word_.bytes(), stream);
    runtime.synchronize(stream);
  }
  return bits;
}

}  // namespace moiety
