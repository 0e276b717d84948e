// What a rank holds of a layer's weights and adapters, as far as other ranks can compare it with theirs.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "adapters/factor_layout.hpp"
#include "parallel/agreement/peers.hpp"
#include "parallel/dispatch/placement.hpp"

namespace moiety {

/// Ranks mostly hold different parts, which no comparison can tell from parts of different wholes. So this compares
/// the whole's fingerprint where a rank has seen the whole, and otherwise whatever several ranks hold.
class Holdings {
 public:
  /// For a layer with groups, where changing an adapter is collective. `weights` outlive it.
  Holdings(const AdapterPool::Impl& pool, std::shared_ptr<const Peers> peers, const LayerWeights& weights,
           const Placement& placement, bool same_tokens);
  /// For one with only an `adapter_group`. There only calls are collective, so they compare the adapters too.
  /// `checkpoint` is 0 for a layer that was made from tensors.
  Holdings(const AdapterPool::Impl& pool, std::shared_ptr<const Peers> peers, Fingerprint checkpoint);

  const Peers& peers() const { return *peers_; }
  bool changes_are_collective() const { return routed_ != nullptr; }
  const HeldState* state() const { return static_cast<const HeldState*>(state_.view().data); }
  std::size_t bytes() const { return state_.bytes(); }

  /// For `announce`. It waits for `stream`.
  Claim describe(const Adapter& adapter, bool in_place, Stream stream) const;
  /// Just before adapter `id` is installed, or without a claim removed. Throws a SharedError if the ranks differ.
  void announce(int id, const Claim* adapter, Stream stream);
  /// Counts an update, and takes the weights' fingerprints again. It does not wait: the next call compares them.
  void weights_changed(Stream stream);
  /// A call's header, with all that the device adds to it.
  Stamping stamping(const Header& header) const;

  bool call_announced = false;  // whether the running call of an `adapter_group` has sent its header

 private:
  /// A local expert that other ranks hold too. The holders' factors add up to zero, and so do their products with the
  /// copies' fingerprints if those are equal.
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
  /// Those of its tensors that every rank is sure to have kept.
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
  Stamping sampling_;  // of both
  const Tensor state_;
  std::uint64_t weight_updates_ = 0;
  std::map<int, Fingerprint> adapters_;  // by id, for an `adapter_group`
};

}  // namespace moiety
