// The kernels by which ranks find out that they differ, and all that their host and GPU versions share.
#pragma once

#include <cstdint>
#include <memory>

#include "core/adapter_table.hpp"
#include "core/exchange.hpp"
#include "core/header.hpp"
#include "moiety/config.hpp"

namespace moiety {

/// Adds `factor` times the fingerprint of a tensor to `sum`.
struct Fingerprinting {
  HashedValues values;
  Fingerprint key = 0;
  std::uint64_t factor = 1;
  Fingerprint* sum = nullptr;
};

/// Fingerprints of what a process holds of a layer. They lie on the device, so that the replay of a graph sends the
/// current ones, and not those of its capture.
struct HeldState {
  std::uint64_t weight_updates = 0;
  Fingerprint weights = 0;
  Fingerprint replicas = 0;
  Fingerprint adapters = 0;
};

/// The caller may write to weights and attached adapters without saying so. Hashing them whole would take too long, so
/// each call hashes this many values of each tensor.
inline constexpr int kSamples = 16;

/// One LoRA factor, of every adapter, that other processes hold too.
struct SampledFactor {
  const Factors* table = nullptr;
  int experts = 0;
  int length = 0;  // of the axis that is not the LoRA rank
  bool is_b = false;
  Topic topic = Topic::kAdapters;

  /// A few values, at places that depend on `key`.
  MOIETY_HOST_DEVICE Fingerprint sample(int slot, Fingerprint key, DType dtype) const {
    const Factors entry = table[slot];
    if (entry.rank == 0) return 0;
    Fingerprint sum = 0;
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int index = 0; index < kSamples; ++index) {
      const Fingerprint place = mix(key, index);
      const auto pick = [&](int shift, int count) {
        return static_cast<std::int64_t>((place >> shift & 0x1FFFFF) * count >> 21);
      };
      const std::int64_t expert = pick(0, experts);
      const std::int64_t rank = pick(21, entry.rank);
      const std::int64_t along = pick(42, length);
      const std::int64_t offset = is_b ? expert * entry.b_expert_stride + along * entry.b_row_stride + rank
                                       : expert * entry.a_expert_stride + rank * entry.a_row_stride + along;
      sum += mix(place, bits_as<std::uint32_t>(load_float(is_b ? entry.b : entry.a, dtype, offset)));
    }
    return sum;
  }
};

/// Writes this process's header: the fields that the host filled in, and the fingerprints that only the device has.
struct Stamping {
  Header header;
  const HeldState* state = nullptr;  // optional
  // Weights that other processes hold too.
  static constexpr int kMostWeights = 9;
  HashedValues weights[kMostWeights];
  int weight_count = 0;
  // The adapters are sampled only while one of them is read from the caller's memory. The others were compared at load.
  SlotDirectory pool;
  DType dtype = DType::kBF16;
  SampledFactor factors[2 * kTargets];
  int factor_count = 0;
  Header* to = nullptr;
  std::uint32_t* cleared = nullptr;  // optional

  /// `index` is below `weight_count * kSamples`.
  MOIETY_HOST_DEVICE Fingerprint sample_weights(int index) const {
    const HashedValues& values = weights[index / kSamples];
    const Fingerprint place = mix(0, index);
    const auto row = static_cast<std::int64_t>((place >> 32) * values.rows() >> 32);
    const auto column = static_cast<std::int64_t>((place & 0xFFFFFFFF) * values.columns() >> 32);
    return values.sum(place, row, column, column + 1, 1);
  }

  MOIETY_HOST_DEVICE int items() const { return pool.has_unchecked() ? pool.slots * factor_count : 0; }
  MOIETY_HOST_DEVICE Topic topic_of(int item) const { return factors[item % factor_count].topic; }
  MOIETY_HOST_DEVICE Fingerprint sample(int item) const {
    const int slot = item / factor_count;
    const int id = pool.id_of_slot[slot];
    return id == kNone ? 0 : factors[item % factor_count].sample(slot, mix(item % factor_count, id), dtype);
  }

  /// Takes the samples' sums for their topics.
  MOIETY_HOST_DEVICE void write(Fingerprint of_weights, Fingerprint adapters, Fingerprint slice_adapters) const {
    const HeldState held = state == nullptr ? HeldState() : *state;
    Header whole = header;
    whole[Topic::kWeightUpdates] = held.weight_updates;
    whole[Topic::kWeights] = held.weights + of_weights;
    whole[Topic::kReplicas] += held.replicas;
    whole[Topic::kAdapters] = held.adapters + adapters;
    whole[Topic::kSliceAdapters] = slice_adapters;
    *to = whole;
    if (cleared != nullptr) *cleared = 0;
  }
};

/// Adds the fingerprints of a batch to a header, for ranks that must all have the same batch.
struct BatchFingerprinting {
  HashedValues input;
  HashedValues input_scales;  // optional
  ExpertLookup experts;
  Strided weights;         // optional
  Strided shared_weights;  // optional
  SlotLookup slots;
  int tokens = 0;
  int top_k = 0;
  bool skips_idle = false;  // a token that has no expert here is not read, and may hold anything
  Header* to = nullptr;

  MOIETY_HOST_DEVICE bool reads(int token) const {
    bool busy = !skips_idle;
    for (int choice = 0; choice < top_k && !busy; ++choice) busy = experts.expert_of(token, choice) != kNone;
    return busy;
  }

  MOIETY_HOST_DEVICE Fingerprint input_sum(int token, int first, int end, int step) const {
    return input.sum(0, token, first, end, step) +
           (input_scales.data ? input_scales.sum(1, token, first, end, step) : 0);
  }

  MOIETY_HOST_DEVICE Fingerprint routing_term(int token, int choice) const {
    const int expert = experts.expert_of(token, choice);
    const float weight = weights && expert != kNone ? weights.value(token, choice) : 0;
    const float shared = shared_weights ? shared_weights.value(token) : 0;
    const Fingerprint key = mix(mix(mix(token, choice), expert), bits_as<std::uint32_t>(weight));
    return mix(key, bits_as<std::uint32_t>(shared));
  }

  /// Hashes the adapter that the token gets, so the term is the same whether the call names it by token or by request.
  MOIETY_HOST_DEVICE Fingerprint adapter_term(int token) const {
    const std::int64_t id = slots.id_or_invalid(token);
    const int slot = slots.checked(id);
    if (slot == kNone) return 0;
    return mix(mix(token, id), slot == kInvalid ? kInvalid : slots.rank_of(slot, kMaxRank));
  }
};

/// Fills a call's output with NaN where it cannot be trusted: all of it if a flag is set, or the rows of bad tokens.
struct Spoiling {
  const std::uint32_t* flags[1 + Comparison::kMaxGroups] = {};  // each is optional
  const std::int32_t* bad_tokens = nullptr;                     // optional, [T]
  Strided output;                                               // [T, H], or the first of `terms` such
  int terms = 1;
  std::int64_t term_stride = 0;
  int hidden = 0;

  MOIETY_HOST_DEVICE bool spoils(std::int64_t token) const {
    bool spoiled = bad_tokens != nullptr && bad_tokens[token] != 0;
    for (const std::uint32_t* flag : flags) spoiled |= flag != nullptr && *flag != 0;
    return spoiled;
  }
  MOIETY_HOST_DEVICE void fill(std::int64_t token, int first, int step) const {
    for (int term = 0; term < terms; ++term) {
      for (int column = first; column < hidden; column += step) {
        store_float(output.data, output.dtype, output.offset(token, column) + term * term_stride, NAN);
      }
    }
  }
};

class AgreementKernels {
 public:
  virtual ~AgreementKernels() = default;
  virtual void run(const Fingerprinting& fingerprinting, const KernelLaunch& on) const = 0;
  virtual void run(const Stamping& stamping, const KernelLaunch& on) const = 0;
  virtual void run(const BatchFingerprinting& fingerprinting, const KernelLaunch& on) const = 0;
  virtual void run(const Comparison& comparison, const KernelLaunch& on) const = 0;
  virtual void run(const Spoiling& spoiling, const KernelLaunch& on) const = 0;
  /// In host memory that the device can write.
  virtual std::shared_ptr<Notices> make_notices(Device device) const = 0;
};

const AgreementKernels& host_agreement_kernels();
const AgreementKernels& cuda_agreement_kernels();

inline const AgreementKernels& agreement_kernels(Device device) {
  return device.kind == DeviceKind::kCpu ? host_agreement_kernels() : cuda_agreement_kernels();
}

}  // namespace moiety
