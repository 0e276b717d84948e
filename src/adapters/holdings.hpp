// What one process holds of a layer's weights and adapters, as far as the other processes can compare it with theirs.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "adapters/factor_layout.hpp"
#include "parallel/agreement/peers.hpp"
#include "parallel/dispatch/placement.hpp"

namespace moiety {

/// The processes of a layer mostly hold different experts or slices, so their values differ even if all come from one
/// adapter. Where each has seen the whole adapter, as when it reads a file, they compare the fingerprint of that.
/// Otherwise they compare only what several of them hold, such as the router and replicated experts.
class Holdings {
 public:
  /// For a layer with groups, where changing an adapter is collective. `weights` outlive it.
  Holdings(const AdapterPool::Impl& pool, std::shared_ptr<const Peers> peers, const LayerWeights& weights,
           const Placement& placement, bool same_tokens);
  /// For a layer with only an `adapter_group`. Its changes are not collective, so each call's header carries a
  /// fingerprint of the adapters. `checkpoint` is 0 for a layer that was made from tensors.
  Holdings(const AdapterPool::Impl& pool, std::shared_ptr<const Peers> peers, Fingerprint checkpoint);

  const Peers& peers() const { return *peers_; }
  bool changes_are_collective() const { return routed_ != nullptr; }
  const HeldState* state() const { return static_cast<const HeldState*>(state_.view().data); }
  std::size_t bytes() const { return state_.bytes(); }

  /// For `announce`. It waits for `stream`.
  Claim describe(const Adapter& adapter, bool in_place, Stream stream) const;
  /// Call it just before adapter `id` is installed, or with a null claim before it is removed. Throws a SharedError if
  /// the processes differ.
  void announce(int id, const Claim* adapter, Stream stream);
  /// Counts an update, and takes the weights' fingerprints again. It does not wait: the next call compares them.
  void weights_changed(Stream stream);
  /// The work that writes a call's header on the device, adding the fingerprints that lie there.
  Stamping stamping(const Header& header) const;

  bool call_announced = false;  // whether the running call of an `adapter_group` has sent its header

 private:
  /// A local expert that other processes hold too. Of n + 1 holders, the first has the `factor` -n and the others 1,
  /// modulo 2^64. Each adds its factor times its copy's fingerprint to a sum over all processes, which is zero if the
  /// copies are equal. So one word of the header compares all replicas.
  struct Replica {
    int local = 0;
    int expert = 0;
    std::uint64_t factor = 0;
  };
  struct CommonFactor {
    Target target;
    bool is_b;
    Topic topic;
  };

  void add_common(Target target, bool a, bool b, Topic topic);
  /// Those of its tensors that every process is sure to have kept.
  std::vector<TensorView> tensors_of(const Projection& projection) const;
  void take_weights(Stream stream) const;
  Fingerprint replicas_of(const Adapter& adapter, Stream stream) const;
  template <class Value>
  void write(Value HeldState::*field, Value value, Stream stream) const;

  const AdapterPool::Impl& pool_;
  const std::shared_ptr<const Peers> peers_;
  const ExpertWeights* routed_ = nullptr;
  std::vector<Projection> common_weights_;
  std::vector<Replica> replicas_;
  std::vector<CommonFactor> common_factors_;
  // Where to sample `common_weights_` and `common_factors_`, which a caller may write to without saying so.
  Stamping sampling_;
  const Tensor state_;
  std::uint64_t weight_updates_ = 0;
  std::map<int, Fingerprint> adapters_;  // by id, for an `adapter_group`
};

}  // namespace moiety
