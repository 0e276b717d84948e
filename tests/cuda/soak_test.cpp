// Random layers, batches and swaps on two streams at once: nothing may hang, and no token's bits may change.
// MOIETY_SOAK_SECONDS sets how long it runs, and MOIETY_SOAK_SEED its first layer.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <future>
#include <iostream>

#include "core/numeric.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"
#include "cuda/gpu.hpp"
#include "support/quantized.hpp"

namespace moiety::test {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kStreams = 2;
constexpr int kSlotsForEachStream = 2;
constexpr int kAdapters = 3;
constexpr int kCountSets = 16;
constexpr std::int64_t kRowsInABurst = 16384;

long setting(const char* name, long otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::atol(value) : otherwise;
}

template <class T>
T one_of(Tensors& random, std::initializer_list<T> values) {
  return values.begin()[random.pick(0, std::ssize(values) - 1)];
}

bool one_in(Tensors& random, int chances) { return random.pick(1, chances) == 1; }

std::vector<std::uint16_t> bits_of(const TensorView& rows, Stream stream) {
  std::vector<std::uint16_t> bits(rows.elements());
  copy(TensorView::contiguous(bits.data(), rows.dtype, {}, {rows.shape[0], rows.shape[1]}), rows, stream);
  return bits;
}

/// A layer, a pool of tokens, and the bits that each token gets with each adapter when nothing else runs.
struct Stock {
  Stock(const std::string& backend, std::uint64_t seed) : random(seed) {
    sizes = {.experts = one_of(random, {1, 3, 8, 60, 128, 300}),
             .dtype = one_of(random, {DType::kBF16, DType::kF16}),
             .gated = !one_in(random, 5),
             .biased = one_in(random, 4)};
    const std::int64_t most = sizes.experts > 100 ? 128 : sizes.experts > 10 ? 256 : 1024;
    const std::int64_t step = one_of(random, {1, 8, 64, 64});
    sizes.hidden = step * random.pick(1, std::min<std::int64_t>(most, 512) / step);
    sizes.width = step * random.pick(1, most / step);
    sizes.shared_width = one_in(random, 3) ? 8 * random.pick(1, 32) : 0;
    tokens = round_up(random.pick(300, 2500), sizes.experts);
    const int top_k = static_cast<int>(std::min<std::int64_t>(sizes.experts, one_of(random, {1, 2, 4, 8, 10})));
    make_rig(backend, {.top_k = top_k, .weight_on_input = one_in(random, 6)});
    draw_tokens(top_k);
    for (int adapter = -1; adapter < kAdapters; ++adapter) remember_outputs(adapter);
  }

  void make_rig(const std::string& backend, const ExpertsConfig& config) {
    LayerWeights weights = random_layer(random, sizes);
    for (Adapter& adapter : adapters) {
      const LayerWeights experts{.routed = weights.routed, .shared = weights.shared};
      adapter = random.to(device, random_adapter(random, experts, one_of(random, {8, 16, 40})));
    }
    Coding coding = all_codings()[random.pick(0, std::ssize(all_codings()) - 1)];
    if (one_in(random, 3) || !suits_gpu({coding})) {
      coding = {};
    } else {
      encode_randomly(random, weights, {coding});
    }
    Options options{.max_rank = 48, .adapters_as_hooks = one_in(random, 10)};
    options.fp8_activations =
        backend == "cuda" && coding.format == WeightFormat::kFp8 && coding.group_size % 128 == 0 && one_in(random, 2);
    options.max_sms = one_of(random, {0, 0, 3, 60});
    options.max_workspace_bytes = one_in(random, 4) ? 2 << 20 : 0;
    description = text("E {}, k {}, H {}, I {}, shared {}, {} in {}", sizes.experts, config.top_k, sizes.hidden,
                       sizes.width, sizes.shared_width, coding.name, name_of(sizes.dtype));
    rig.emplace(backend, config, weights, options);
  }

  // Runs of tokens are routed evenly, to a few experts, or with holes.
  void draw_tokens(int top_k) {
    std::vector<std::int64_t> ids;
    while (std::ssize(ids) < tokens * top_k) {
      const std::int64_t highest =
          one_in(random, 2) ? sizes.experts - 1 : random.pick(0, std::min<std::int64_t>(sizes.experts - 1, 9));
      const bool holes = one_in(random, 3);
      for (std::int64_t i = random.pick(1, 600) * top_k; i > 0; --i)
        ids.push_back(holes && one_in(random, 2) ? -1 : random.pick(0, highest));
    }
    ids.resize(tokens * top_k);
    input = random.to(device, random.random(sizes.dtype, {tokens, sizes.hidden}));
    routing = random.to(device, Routing{random.ids({tokens, top_k}, ids, one_of(random, {DType::kI32, DType::kI64})),
                                        random.random(DType::kF32, {tokens, top_k}, 0.5F)});
    std::vector<std::int64_t> counts(sizes.experts, capacity());
    while (std::ssize(counts) < kCountSets * sizes.experts)
      counts.push_back(random.pick(0, random.pick(0, capacity())));
    host_counts = counts;
    slab_counts = random.to(device, random.ids({kCountSets, sizes.experts}, counts));
  }

  void remember_outputs(int adapter) {
    if (adapter >= 0) rig->experts.adapters().replace(0, adapters[adapter]);
    Batch batch{.input = input,
                .routing = routing,
                .adapters = {.ids = random.ids({1}, {std::min(adapter, 0)}).repeat(0, tokens).select(1, 0)},
                .output = random.dirty(sizes.dtype, shape_of(input), device)};
    routed_bits.push_back(bits_of(rig->run(batch), {}));
    if (!takes_slabs()) return;
    batch.routing = {};
    batch.slab_counts = slab_counts.select(0, 0);
    slab_bits.push_back(bits_of(rig->run(batch), {}));
  }

  std::int64_t capacity() const { return tokens / sizes.experts; }
  bool takes_slabs() const { return sizes.shared_width == 0; }
  bool can_attach() const { return sizes.hidden % 8 == 0 && sizes.width % 8 == 0; }

  Tensors random;
  Device device = Device::best();
  Sizes sizes;
  std::string description;
  std::int64_t tokens = 0;
  std::optional<ExpertsRig> rig;
  Adapter adapters[kAdapters];
  TensorView input;
  Routing routing;
  TensorView slab_counts;  // [kCountSets, E]; the first set fills every slab
  std::vector<std::int64_t> host_counts;
  std::vector<std::vector<std::uint16_t>> routed_bits;  // without an adapter, then with each
  std::vector<std::vector<std::uint16_t>> slab_bits;
};

/// Calls the layer on a stream of its own, and swaps the adapters of slots of its own.
class Caller {
 public:
  Caller(Stock& stock, int index, std::uint64_t seed) : stock_(stock), random_(seed), experts_(stock.rig->experts) {
    for (int& slot : slots_) slot = static_cast<int>(index + kStreams * (2 * random_.pick(0, 63) + (&slot - slots_)));
    std::vector<std::int64_t> ids;
    for (std::int64_t token = 0; token < stock.tokens; ++token) {
      const std::int64_t own = own_slot_of_token_.emplace_back(random_.pick(-1, kSlotsForEachStream - 1));
      ids.push_back(own < 0 ? -1 : slots_[own]);
    }
    adapter_ids_ = random_.to(stock.device, random_.ids({stock.tokens}, ids));
    output_ = random_.dirty(stock.sizes.dtype, {kRowsInABurst, stock.sizes.hidden}, stock.device);
    workspace_ = random_.workspace(
        std::max(experts_.workspace_bytes(stock.tokens), experts_.slab_workspace_bytes(stock.tokens)), stock.device);
    for (int own = 0; own < kSlotsForEachStream; ++own) swap(own);
  }

  /// Makes many calls without waiting, then compares all that they wrote. Returns how many rows differ.
  std::int64_t burst() {
    const std::int64_t row_bytes = stock_.sizes.hidden * 2;
    runtime_of(stock_.device).fill(output_.data, 0xFF, kRowsInABurst * row_bytes, stream_);
    std::vector<const std::uint16_t*> expected;  // null for a row that must stay as it is
    while (std::ssize(expected) + stock_.tokens <= kRowsInABurst) {
      if (one_in(random_, 8)) swap(static_cast<int>(random_.pick(0, kSlotsForEachStream - 1)));
      call(expected);
    }
    const std::vector<std::uint16_t> bits = bits_of(output_.slice(0, 0, std::ssize(expected)), stream_);
    const std::vector<std::uint16_t> untouched(stock_.sizes.hidden, 0xFFFF);
    std::int64_t wrong = 0;
    for (std::int64_t row = 0; row < std::ssize(expected); ++row) {
      wrong += std::memcmp(&bits[row * stock_.sizes.hidden],
                           expected[row] != nullptr ? expected[row] : untouched.data(), row_bytes) != 0;
    }
    return wrong;
  }

  std::int64_t calls = 0;
  std::int64_t swaps = 0;

 private:
  void swap(int own) {
    ++swaps;
    adapter_in_[own] = static_cast<int>(random_.pick(0, kAdapters - 1));
    const Adapter& adapter = stock_.adapters[adapter_in_[own]];
    // Attaching does not wait for the stream, so it is the harder test.
    if (stock_.can_attach() && !one_in(random_, 8)) return experts_.adapters().attach(slots_[own], adapter, stream_);
    experts_.adapters().replace(slots_[own], adapter, stream_);
  }

  void call(std::vector<const std::uint16_t*>& expected) {
    ++calls;
    const bool slabs = stock_.takes_slabs() && one_in(random_, 20);
    const std::int64_t longest = one_of<std::int64_t>(random_, {1, 4, 4, 16, 16, 40, 40, 130, 300, stock_.tokens});
    const std::int64_t tokens = slabs ? stock_.tokens : random_.pick(1, longest);
    const std::int64_t first = random_.pick(0, stock_.tokens - tokens);
    const std::int64_t counts = random_.pick(0, kCountSets - 1);
    const auto part = [&](const TensorView& all) { return all.slice(0, first, tokens); };
    Batch batch{.input = part(stock_.input),
                .adapters = {.ids = part(adapter_ids_)},
                .output = output_.slice(0, std::ssize(expected), tokens),
                .expected_pairs = one_in(random_, 4) ? random_.pick(1, 8 * tokens) : 0};
    if (slabs) {
      batch.slab_counts = stock_.slab_counts.select(0, counts);
    } else {
      batch.routing = {part(stock_.routing.ids), part(stock_.routing.weights)};
    }
    experts_.forward(batch, workspace_, stream_);

    for (std::int64_t token = first; token < first + tokens; ++token) {
      const std::int64_t own = own_slot_of_token_[token];
      const auto& bits = (slabs ? stock_.slab_bits : stock_.routed_bits)[own < 0 ? 0 : adapter_in_[own] + 1];
      const bool masked = slabs && token % stock_.capacity() >=
                                       stock_.host_counts[counts * stock_.sizes.experts + token / stock_.capacity()];
      expected.push_back(masked ? nullptr : &bits[token * stock_.sizes.hidden]);
    }
  }

  const Stock& stock_;
  Tensors random_;
  Experts& experts_;
  OwnStream stream_;
  int slots_[kSlotsForEachStream];
  int adapter_in_[kSlotsForEachStream] = {};
  std::vector<std::int64_t> own_slot_of_token_;
  TensorView adapter_ids_;
  TensorView output_;
  Workspace workspace_;
};

class Soak : public BackendTest {};

TEST_P(Soak, NothingHangsAndNoBitChanges) {
  constexpr std::chrono::milliseconds kLeastForALayer{50};
  constexpr std::chrono::seconds kPatience{30};
  const auto end = Clock::now() + std::chrono::seconds(setting("MOIETY_SOAK_SECONDS", 1));
  std::int64_t layers = 0;
  std::int64_t calls = 0;
  std::int64_t swaps = 0;
  for (std::uint64_t seed = setting("MOIETY_SOAK_SEED", 1); Clock::now() < end; ++seed, ++layers) {
    const auto start = Clock::now();
    Stock stock(backend(), seed);
    const std::string layer = text("seed {}: {}", seed, stock.description);
    SCOPED_TRACE(layer);
    Caller callers[kStreams] = {{stock, 0, ~seed}, {stock, 1, ~seed << 1}};
    // At least half of the time goes into calls.
    const auto until = Clock::now() + std::max<Clock::duration>(Clock::now() - start, kLeastForALayer);
    std::vector<std::future<std::int64_t>> threads;
    for (Caller& caller : callers) {
      threads.push_back(std::async(std::launch::async, [&caller, until] {
        std::int64_t wrong = 0;
        do wrong += caller.burst();
        while (Clock::now() < until);
        return wrong;
      }));
    }
    for (std::future<std::int64_t>& thread : threads) {
      if (thread.wait_until(until + kPatience) == std::future_status::timeout) {
        std::cerr << "it hangs at " << layer << std::endl;
        std::_Exit(EXIT_FAILURE);  // the threads cannot be joined
      }
      EXPECT_EQ(thread.get(), 0) << "rows differ";
    }
    EXPECT_EQ(stock.rig->experts.take_faults(), 0U);
    for (const Caller& caller : callers) {
      calls += caller.calls;
      swaps += caller.swaps;
    }
  }
  std::cout << layers << " layers, " << calls << " calls, " << swaps << " swaps" << std::endl;
}

MOIETY_ON_BACKENDS(Soak, "cuda", "cuda-sm80");

}  // namespace
}  // namespace moiety::test
