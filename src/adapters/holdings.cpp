#include "adapters/holdings.hpp"

#include "adapters/pool.hpp"
#include "core/fingerprint.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

Tensor make_state(Device device) {
  Tensor state(DType::kU8, device, {sizeof(HeldState)});
  runtime_of(device).fill(state.view().data, 0, state.bytes(), {});
  return state;
}

// A first axis of one entry serves every expert.
TensorView of_expert(const TensorView& stack, int local) { return stack.slice(0, stack.shape[0] == 1 ? 0 : local, 1); }

}  // namespace

Holdings::Holdings(const AdapterPool::Impl& pool, std::shared_ptr<const Peers> peers, const LayerWeights& weights,
                   const Placement& placement, bool same_tokens)
    : pool_(pool), peers_(std::move(peers)), routed_(&weights.routed), state_(make_state(pool.rules().device)) {
  for (int local = 0; local < std::ssize(placement.local_experts); ++local) {
    const int expert = placement.local_experts[local];
    const std::uint64_t others = placement.replica_starts[expert + 1] - placement.replica_starts[expert];
    const bool is_first = placement.owners[expert] == peers_->expert_rank;
    if (others > 0) replicas_.push_back({local, expert, is_first ? 0 - others : 1});
  }
  for (const Target target : {Target::kRouter, Target::kSharedExpertGate, Target::kLatentIn, Target::kLatentOut}) {
    add_common(target, true, true, Topic::kAdapters);
  }
  // Slicing an expert's width cuts gate's and up's B and down's A. Every slice has the whole of the other factors.
  add_common(Target::kSharedGate, true, !same_tokens, Topic::kAdapters);
  add_common(Target::kSharedUp, true, !same_tokens, Topic::kAdapters);
  add_common(Target::kSharedDown, !same_tokens, true, Topic::kAdapters);
  if (peers_->tensor_ranks > 1 && !pool.rules().sharding.divides()) {
    add_common(Target::kGate, true, false, Topic::kSliceAdapters);
    add_common(Target::kUp, true, false, Topic::kSliceAdapters);
    add_common(Target::kDown, false, true, Topic::kSliceAdapters);
  }

  const RouterWeights& router = weights.router;
  common_weights_ = {{router.weight},       {router.bias},     {router.selection_bias}, {router.shared_gate},
                     {router.expert_scale}, weights.latent_in, weights.latent_out};
  if (same_tokens) {
    common_weights_.back().bias = {};  // only the first process has it
  } else {
    common_weights_.insert(common_weights_.end(), {weights.shared.gate, weights.shared.up, weights.shared.down});
  }
  for (const Projection& projection : common_weights_) {
    const TensorView first = tensors_of(projection).front();
    if (first.defined()) sampling_.weights[sampling_.weight_count++] = HashedValues(first);
  }
  take_weights({});
}

Holdings::Holdings(const AdapterPool::Impl& pool, std::shared_ptr<const Peers> peers, Fingerprint checkpoint)
    : pool_(pool), peers_(std::move(peers)), state_(make_state(pool.rules().device)) {
  write(&HeldState::weights, checkpoint, {});
  synchronize(pool.rules().device);
}

void Holdings::add_common(Target target, bool a, bool b, Topic topic) {
  if (pool_.table(target) == nullptr) return;
  const MatrixShape& shape = pool_.rules().targets[static_cast<int>(target)];
  for (const bool is_b : {false, true}) {
    if (!(is_b ? b : a)) continue;
    common_factors_.push_back({target, is_b, topic});
    sampling_.factors[sampling_.factor_count++] = {.table = pool_.table(target),
                                                   .experts = static_cast<int>(shape.experts),
                                                   .length = static_cast<int>(is_b ? shape.out : shape.in),
                                                   .is_b = is_b,
                                                   .topic = topic};
  }
}

// A loaded layer frees the quantised tensors that its back end has repacked. The comparison of the checkpoint's files
// covers those.
std::vector<TensorView> Holdings::tensors_of(const Projection& projection) const {
  if (!projection.quantized()) return {projection.weight, projection.bias};
  if (pool_.origin->layer) return {projection.bias};
  const Quantization& form = projection.quantization;
  return {projection.weight, projection.bias, form.scales, form.zeros, form.group_index, form.global_scale};
}

template <class Value>
void Holdings::write(Value HeldState::*field, Value value, Stream stream) const {
  auto* state = static_cast<HeldState*>(state_.view().data);
  const Patch patch{&(state->*field), &value, sizeof(value)};
  runtime_of(pool_.rules().device).patch({&patch, 1}, stream);
}

Claim Holdings::describe(const Adapter& adapter, bool in_place, Stream stream) const {
  Claim claim{text("step: {} an adapter\n", in_place ? "attaching" : "loading")};
  for (int index = 0; index < kTargets; ++index) {
    const Lora& lora = adapter.targets[index];
    const bool routed = index < kRoutedTargets;
    // The routed experts are compared only within a tensor group: other processes' experts may have another LoRA rank,
    // or no factors at all. An `adapter_group` spans only the routed experts, so it compares nothing else.
    if (!routed && !changes_are_collective()) break;
    (routed ? claim.in_tensor_group : claim.everywhere) +=
        text("rank and scale of the adapter's {}: {}, {}\n", name_of(static_cast<Target>(index)),
             lora.defined() ? lora.b.shape[2] : 0, lora.defined() ? lora.scale : 0);
  }
  if (adapter.origin != nullptr && adapter.origin->whole && !in_place) {
    claim.everywhere += text("adapter's values: fingerprint {:x}\n", *adapter.origin->whole);
    return claim;
  }
  claim.everywhere += "adapter's values: given in parts\n";
  for (const auto& [target, is_b, topic] : common_factors_) {
    if (!adapter[target].defined()) continue;
    const Fingerprint values = fingerprint_of(is_b ? adapter[target].b : adapter[target].a, pool_.threads, stream);
    (topic == Topic::kSliceAdapters ? claim.in_tensor_group : claim.everywhere) +=
        text("adapter's {}.{}: fingerprint {:x}\n", name_of(target), is_b ? "b" : "a", values);
  }
  claim.replicas = replicas_of(adapter, stream);
  return claim;
}

Fingerprint Holdings::replicas_of(const Adapter& adapter, Stream stream) const {
  Fingerprint sum = 0;
  for (const auto& [local, expert, factor] : replicas_) {
    Fingerprint copy = expert;
    for (const Lora& lora : std::span(adapter.targets).first(kRoutedTargets)) {
      copy = mix(copy, lora.defined() ? bits_as<std::uint32_t>(lora.scale) : 0);
      if (!lora.defined()) continue;
      copy = mix(copy, fingerprint_of(of_expert(lora.a, local), pool_.threads, stream));
      copy = mix(copy, fingerprint_of(of_expert(lora.b, local), pool_.threads, stream));
    }
    sum += factor * copy;
  }
  return sum;
}

void Holdings::announce(int id, const Claim* adapter, Stream stream) {
  Claim claim = adapter != nullptr ? *adapter : Claim{"step: unloading an adapter\n"};
  claim.everywhere.insert(claim.everywhere.find('\n') + 1, text("adapter id: {}\n", id));
  if (changes_are_collective()) return peers_->agree(Step::kChangingAdapters, claim, stream);

  adapters_[id] = fingerprint_of(claim.everywhere + claim.in_tensor_group);
  if (adapter == nullptr) adapters_.erase(id);
  Fingerprint sum = 0;
  for (const auto& entry : adapters_) sum += entry.second;
  write(&HeldState::adapters, sum, stream);
}

void Holdings::weights_changed(Stream stream) {
  write(&HeldState::weight_updates, ++weight_updates_, stream);
  if (changes_are_collective()) take_weights(stream);
}

void Holdings::take_weights(Stream stream) const {
  write(&HeldState::weights, Fingerprint{0}, stream);
  write(&HeldState::replicas, Fingerprint{0}, stream);
  auto* state = static_cast<HeldState*>(state_.view().data);
  const Device device = pool_.rules().device;
  Fingerprint key = 0;
  const auto add = [&](const TensorView& tensor, std::uint64_t factor, Fingerprint* sum) {
    key = mix(key, 0);
    agreement_kernels(device).run(Fingerprinting{HashedValues(tensor), key, factor, sum},
                                  {device, stream, pool_.threads});
  };
  for (const Projection& projection : common_weights_) {
    for (const TensorView& tensor : tensors_of(projection)) add(tensor, 1, &state->weights);
  }
  for (const auto& [local, expert, factor] : replicas_) {
    key = expert;
    for (const Projection* projection : {&routed_->gate, &routed_->up, &routed_->down}) {
      for (const TensorView& tensor : tensors_of(*projection)) {
        if (tensor.defined()) add(of_expert(tensor, local), factor, &state->replicas);
      }
    }
  }
}

Stamping Holdings::stamping(const Header& header) const {
  Stamping stamping = sampling_;
  stamping.header = header;
  stamping.state = state();
  stamping.pool = pool_.directory();
  stamping.dtype = pool_.rules().dtype;
  return stamping;
}

}  // namespace moiety
