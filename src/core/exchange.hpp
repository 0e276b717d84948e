// The kernels that dispatchers are made of, and all that their host and GPU versions share.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "core/lookup.hpp"
#include "moiety/parallel.hpp"

namespace moiety {

/// In place of a position: the bin was full.
inline constexpr int kOverflow = -2;

/// Prepares a batch for dispatch: it picks a replica for each chosen expert, and gives each token one adapter id. A bad
/// id is replaced by -1, or the rank that received it would report the sender's fault. Its token is marked in
/// `bad_tokens`, and the sender fills its output with NaN.
struct Assignment {
  ExpertLookup experts;  // without a map
  Strided weights;
  SlotLookup slots;
  const std::int32_t* replica_starts = nullptr;  // [E + 1]: where the ids of each expert's further copies start
  /// Picks a replica by the token's position in the batch. Otherwise a hash of its routing weight picks, so that a
  /// token's bits do not depend on its batch.
  bool by_place = false;
  int tokens = 0;
  int top_k = 0;
  std::int32_t* to_ids = nullptr;          // [T, k]
  std::int32_t* to_adapter_ids = nullptr;  // [T]
  std::int32_t* bad_tokens = nullptr;      // [T]
  FaultFlags* faults = nullptr;

  /// Returns `Fault` bits.
  MOIETY_HOST_DEVICE std::uint32_t assign(int pair) const {
    const int token = pair / top_k;
    const int choice = pair % top_k;
    const int expert = experts.expert_of(token, choice);
    to_ids[pair] = expert < 0 ? kNone : copy_of(expert, token, choice);
    if (choice != 0) return 0;

    const std::int64_t id = slots.id_or_invalid(token);
    const int slot = slots.checked(id);
    to_adapter_ids[token] = slot < 0 ? kNone : static_cast<int>(id);
    std::uint32_t found = slot == kInvalid ? kBadAdapterId : 0U;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (int each = 0; each < top_k; ++each) found |= experts.expert_of(token, each) == kInvalid ? kBadExpertId : 0U;
    bad_tokens[token] = found != 0 ? 1 : 0;
    return found;
  }

  MOIETY_HOST_DEVICE int copy_of(int expert, int token, int choice) const {
    const auto replicas = static_cast<std::uint32_t>(replica_starts[expert + 1] - replica_starts[expert]);
    if (replicas == 0) return expert;
    auto key = static_cast<std::uint32_t>(token);
    if (!by_place)
      key = (bits_as<std::uint32_t>(weights.value(token, choice)) * std::uint64_t{0x9E3779B97F4A7C15}) >> 40;
    const auto copy = static_cast<int>(key % (replicas + 1));
    return copy == 0 ? expert : replica_starts[expert] + copy - 1;
  }
};

/// A stable counting sort. A bin is a rank or a slab, and its pairs get consecutive positions in the order of the
/// batch.
struct Binning {
  Strided ids;
  const std::int32_t* bin_of = nullptr;  // for each id; -1 for none
  int id_count = 0;
  int tokens = 0;
  int top_k = 0;
  int bins = 0;
  bool once = false;                     // a token takes one position in a bin, at its first choice there
  int capacity = 0;                      // bin b starts at b * capacity, unless `totals` is given
  const std::int32_t* totals = nullptr;  // the `counts` of an earlier run: the bins then lie end to end
  std::int32_t* positions = nullptr;     // optional, [T, k]: a position, kNone or kOverflow
  std::int32_t* counts = nullptr;        // optional, [bins]; at most `capacity`
  FaultFlags* faults = nullptr;

  /// A token's choices, as bits.
  struct Choices {
    std::uint32_t placed = 0;    // that take a position in the bin
    std::uint32_t unplaced = 0;  // for which it is this bin's job to write kNone
  };

  MOIETY_HOST_DEVICE Choices choices(int token, int bin) const {
    std::uint32_t inside = 0;
    std::uint32_t nowhere = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 8
#endif
    for (int choice = 0; choice < top_k; ++choice) {
      const std::int64_t id = ids.index(token, choice);
      const bool valid = id >= 0 && id < id_count;
      const int its_bin = bin_of[valid ? id : 0];
      inside |= (valid && its_bin == bin ? 1U : 0U) << choice;
      nowhere |= (!valid || its_bin < 0 ? 1U : 0U) << choice;
    }
    const std::uint32_t placed = once ? inside & (0 - inside) : inside;
    return {placed, (inside & ~placed) | (bin == 0 ? nowhere : 0)};
  }

  /// `index` is how many positions of the bin earlier tokens took.
  MOIETY_HOST_DEVICE void write(int token, Choices its, int start, int index) const {
    if (positions == nullptr || (its.placed | its.unplaced) == 0) return;
    for (int choice = 0; choice < top_k; ++choice) {
      std::int32_t& position = positions[token * top_k + choice];
      if ((its.unplaced >> choice & 1) != 0) position = kNone;
      if ((its.placed >> choice & 1) == 0) continue;
      position = index < capacity ? start + index : kOverflow;
      ++index;
    }
  }

  MOIETY_HOST_DEVICE int start_of(int bin) const {
    if (totals == nullptr) return positions == nullptr ? 0 : bin * capacity;
    int start = 0;
    for (int earlier = 0; earlier < bin; ++earlier) start += totals[earlier];
    return start;
  }
};

/// A token as it travels: its values, their scales, then its label of expert ids, routing weights and adapter id.
struct RowFormat {
  static constexpr int kPiece = 8;  // values that are read and written together
  static constexpr int kFp8Group = 128;
  static constexpr int kFp4Group = 16;

  Payload payload;
  DType dtype;
  int hidden;
  int top_k;  // 0 for a label without a routing
  // Offsets in bytes.
  int scales;
  int row_scale;
  int ids;
  int weights;
  int slot;
  int bytes;

  RowFormat(Payload its_payload, DType its_dtype, std::int64_t its_hidden, int its_top_k)
      : payload(its_payload), dtype(its_dtype), hidden(static_cast<int>(its_hidden)), top_k(its_top_k) {
    const bool plain = payload == Payload::kPlain;
    const bool fp8 = payload == Payload::kFp8;
    const int values = round_up(hidden, kPiece);
    scales = plain ? values * static_cast<int>(size_of(dtype)) : fp8 ? values : values / 2;
    row_scale = scales + (plain ? 0 : fp8 ? 4 * ceil_div(hidden, kFp8Group) : round_up(ceil_div(hidden, kFp4Group), 4));
    ids = row_scale + (plain || fp8 ? 0 : 4);
    weights = ids + 4 * top_k;
    slot = weights + 4 * top_k;
    bytes = round_up(slot + 4, plain ? 128 : 32);  // the experts read plain rows in place, by whole cache lines
  }

  template <class T>
  MOIETY_HOST_DEVICE T* field(std::byte* rows, std::int64_t row, int offset) const {
    return reinterpret_cast<T*>(rows + row * bytes + offset);
  }
};

/// As bits, which order magnitudes as floats do, and put NaN above all.
MOIETY_HOST_DEVICE inline std::uint32_t magnitude_bits(float value) {
  return bits_as<std::uint32_t>(value) & 0x7FFFFFFF;
}
inline constexpr std::uint32_t kInfinityBits = 0x7F800000;

/// The least power of two that brings `largest` within E4M3's 448. Decoding is then exact in any dtype.
MOIETY_HOST_DEVICE inline float fp8_scale(std::uint32_t largest) {
  const int exponent = static_cast<int>((largest + 0x1FFFFF) >> 23) - 8;
  return largest >= kInfinityBits ? NAN : bits_as<float>((exponent < 1 ? 1 : exponent) << 23);
}

MOIETY_HOST_DEVICE inline float fp4_row_scale(std::uint32_t largest) {
  return largest >= kInfinityBits ? NAN : fmaxf(bits_as<float>(largest) * (1.0F / (6 * 448)), 0x1p-110F);
}

/// The scale of one group of an NVFP4 row.
struct Fp4Scale {
  std::uint8_t code;
  float inverse;

  MOIETY_HOST_DEVICE Fp4Scale(std::uint32_t largest, float row_scale)
      : code(to_e4m3(bits_as<float>(largest) / (6 * row_scale))),
        inverse(code == 0 ? 0 : 1 / (from_e4m3(code) * row_scale)) {}

  /// Rounds to the nearest E2M1 value, ties to even. The codes 0 to 7 stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6, so the
  /// code is the least of three linear functions of the magnitude. Adding 2^23 rounds it into the low bits.
  MOIETY_HOST_DEVICE std::uint32_t encode(float value) const {
    const float size = fabsf(value * inverse);
    const float step = fminf(fminf(2 * size, size + 2), fminf(size * 0.5F + 4, 7));
    return (bits_as<std::uint32_t>(step + 0x1p23F) & 7) | (bits_as<std::uint32_t>(value) >> 28 & 8);
  }
};

/// Writes each token to its positions among `rows`.
struct Packing {
  RowFormat format;
  Strided input;
  Strided ids;
  Strided weights;
  Strided slots;  // optional
  int tokens = 0;
  int targets = 1;                          // positions of each token
  const std::int32_t* positions = nullptr;  // [T, targets]; without it, token t goes to row t
  bool weighted = false;                    // plain values are multiplied by the routing weight of their target
  std::byte* rows = nullptr;
  // Messages of a fixed size have unused rows. In each of `bins` bins of `capacity` rows, those are labelled as empty.
  int bins = 0;
  int capacity = 0;
  const std::int32_t* counts = nullptr;  // without it, the one bin holds `tokens`

  MOIETY_HOST_DEVICE int position(int token, int target) const {
    return positions == nullptr ? token : positions[token * targets + target];
  }
  /// Writes part 0 to `top_k` of a row's label. A token of kNone labels it as empty.
  MOIETY_HOST_DEVICE void label(int row, int token, int part) const {
    const bool empty = token == kNone;
    if (part == format.top_k) {
      *format.field<int>(rows, row, format.slot) = empty || !slots ? kNone : static_cast<int>(slots.index(token));
      return;
    }
    format.field<int>(rows, row, format.ids)[part] = empty ? kNone : static_cast<int>(ids.index(token, part));
    format.field<float>(rows, row, format.weights)[part] = empty ? 0 : weights.value(token, part);
  }
  MOIETY_HOST_DEVICE int count(int bin) const { return counts == nullptr ? tokens : counts[bin]; }
};

/// Decodes quantised rows. Those that name no expert are left out.
struct Unpacking {
  RowFormat format;
  std::byte* rows = nullptr;
  int count = 0;
  Strided output;  // [count, H], of the format's dtype
};

/// output[t] = the sum, in order and in f32, of weights[t, j] * rows[position(t, j)], plus addend[t]. A token with a
/// position of kOverflow becomes NaN.
struct Summation {
  Strided rows;
  const std::int32_t* positions = nullptr;  // [T, terms]; without it, term j is row j * term_stride + t
  int terms = 0;
  int term_stride = 0;
  Strided weights;  // optional
  Strided addend;   // optional
  Strided output;
  int tokens = 0;
  int hidden = 0;
  bool skips_empty = false;  // a token without terms is not written

  MOIETY_HOST_DEVICE int position(int token, int term) const {
    return positions == nullptr ? term * term_stride + token : positions[token * terms + term];
  }
};

struct KernelLaunch {
  Device device;
  Stream stream;
  int threads = 1;
};

class ExchangeKernels {
 public:
  virtual ~ExchangeKernels() = default;
  virtual void run(const Assignment& assignment, const KernelLaunch& on) const = 0;
  virtual void run(const Binning& binning, const KernelLaunch& on) const = 0;
  virtual void run(const Packing& packing, const KernelLaunch& on) const = 0;
  virtual void run(const Unpacking& unpacking, const KernelLaunch& on) const = 0;
  virtual void run(const Summation& summation, const KernelLaunch& on) const = 0;
};

const ExchangeKernels& host_exchange_kernels();
const ExchangeKernels& cuda_exchange_kernels();

template <class Work>
void run_kernel(const Work& work, const KernelLaunch& on) {
  (on.device.kind == DeviceKind::kCpu ? host_exchange_kernels() : cuda_exchange_kernels()).run(work, on);
}

}  // namespace moiety
