// Checks of one call. They allocate only to throw.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/lookup.hpp"
#include "core/tensor_checks.hpp"
#include "moiety/config.hpp"

namespace moiety {

/// The shapes, types and devices of one call's tensors. Making it checks the input.
class CallChecks {
 public:
  CallChecks(const TensorView& input, Device device, std::int64_t hidden, const ExpertsConfig& config,
             Holds holds = Holds::kFloats);

  std::int64_t tokens() const { return input_.shape[0]; }
  void output(const TensorView& output) const;
  void output_gradient(const TensorView& gradient) const;
  void routing(const char* name, const Routing& routing) const;
  /// Either tensor may be left out.
  void record(const Routing& record) const;
  void adapters(const AdapterChoice& choice) const;
  /// Of a batch that has `slab_counts`.
  void slabs(const Batch& batch, std::int64_t experts) const;

 private:
  const TensorView& input_;
  const ExpertsConfig& config_;
};

void check_tokens(std::int64_t tokens, int top_k);

/// These read the ids, which must be on the host. The masked rows of slabs may hold any adapter id.
void check_expert_ids(const char* name, const ExpertLookup& experts, int top_k);
void check_adapter_ids(const SlotLookup& slots, std::int64_t tokens, const ExpertLookup& experts = {});

/// What to ask the caller for, so that `needed` bytes remain once the workspace is aligned.
std::size_t with_room_to_align(std::size_t needed);
/// The `needed` bytes. `sized_by` names the function that gives the size, for the message.
Workspace align_workspace(Workspace workspace, std::size_t needed, std::int64_t tokens,
                          const char* sized_by = "workspace_bytes");

}  // namespace moiety
