// Holds both calls of a `Linear`, on every fast back end, to the reference and to the same bits for a token in any
// batch.
#include "moiety/linear.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <ostream>

#include "properties/engine.hpp"
#include "support/backends.hpp"
#include "support/quantized.hpp"

namespace moiety::test {
namespace {

using Ids = std::vector<std::int64_t>;

struct LinearScenario {
  std::string name;
  std::int64_t in;
  std::vector<std::int64_t> outs;
  std::int64_t tokens;
  std::vector<int> ranks;  // of each adapter
  DType dtype = DType::kBF16;
  std::vector<std::string> codings;  // of the outputs in turn; none for plain weights
};

// The sizes lie on both sides of the kernels' tiles, windows, pieces, rank chunks and longest calls.
std::vector<LinearScenario> linear_scenarios() {
  std::vector<LinearScenario> scenarios{
      {"qkv", 128, {576, 64, 64}, 70, {16, 16, 8}},
      {"several_tiles", 448, {328, 72}, 150, {16, 40, 8}},
      {"one_token", 1096, {72}, 1, {16}},
      {"odd_sizes", 77, {1, 35, 515}, 19, {1, 3, 21, 6}, DType::kF16},
      {"many_pieces", 9300, {24}, 9, {4, 17}},
      {"high_ranks", 64, {40, 40}, 40, {64, 100, 33}, DType::kF16},
      {"most_outputs", 16, std::vector<std::int64_t>(kMaxOutputs, 8), 20, {2, 5}},
      {"many_adapters", 32, {48}, 600, std::vector<int>(300, 4)},
      {"long_batch", 16, {8}, 8300, {8}},
      {"f32", 50, {33, 7}, 20, {5, 40}, DType::kF32},
      {"mixed_formats", 256, {64, 24, 40}, 20, {16, 5}, DType::kF16, {"int4", "fp8_row", "mxfp4"}}};
  for (const Coding& coding : all_codings()) {
    scenarios.push_back({coding.name, 384, {72}, 6, {16, 3}, DType::kBF16, {coding.name}});
  }
  return scenarios;
}

struct LinearCase {
  Engine engine;
  LinearScenario scenario;
  bool adds;  // add_update, or else forward
};

std::ostream& operator<<(std::ostream& out, const LinearCase& tested) { return out << tested.scenario.name; }

std::vector<LinearCase> linear_cases() {
  std::vector<LinearCase> cases;
  for (const LinearScenario& scenario : linear_scenarios()) {
    std::vector<Engine> engines = cpu_engines();
    const auto suits = [](const std::string& name) { return suits_gpu({coding_called(name)}); };
    if (scenario.dtype != DType::kF32 && std::ranges::all_of(scenario.codings, suits)) {
      engines.insert(engines.end(), {{"cuda"}, {"cuda-sm80"}});
    }
    for (const Engine& engine : engines) {
      cases.push_back({engine, scenario, false});
      if (scenario.codings.empty()) cases.push_back({engine, scenario, true});
    }
  }
  return cases;
}

class LinearProperties : public testing::TestWithParam<LinearCase> {
 protected:
  // A batch on the host. `base` is all outputs side by side, as they are before the call.
  struct Rows {
    TensorView input;
    TensorView base;
    AdapterChoice adapters;
  };
  // How the call's tensors lie on the device.
  struct Layout {
    std::optional<DType> dtype;
    bool transposed = false;
    int margin = 0;  // columns on both sides
  };

  void SetUp() override {
    if (!GetParam().engine.available()) GTEST_SKIP() << "this machine cannot run " << GetParam().engine.name();
    for (std::size_t i = 0; i < scenario.outs.size(); ++i) {
      Projection& projection = weights.emplace_back(Projection{random_matrix(scenario.outs[i], scenario.in)});
      if (!scenario.codings.empty()) encode_randomly(tensors, projection, coding_called(scenario.codings[i]));
      if (i % 2 == 0) projection.bias = tensors.random(DType::kF32, {1, scenario.outs[i]});
    }
    for (const int rank : scenario.ranks) {
      Adapter& adapter = adapters.emplace_back();
      for (std::size_t i = 0; i < scenario.outs.size(); ++i) {
        if (adapters.size() == 2 && i == 1) continue;  // an adapter need not update every output
        adapter.targets[i] = {random_matrix(rank, scenario.in), random_matrix(scenario.outs[i], rank),
                              0.75F + 0.25F * i};
      }
    }
    ids.resize(scenario.tokens);
    for (std::int64_t& id : ids) id = tensors.pick(-1, std::ssize(adapters) - 1);
    ids[0] = 0;
    rows = {tensors.random(scenario.dtype, {scenario.tokens, scenario.in}),
            tensors.random(scenario.dtype, {scenario.tokens, columns}),
            {tensors.ids({scenario.tokens}, ids)}};
  }

  // Its rows are padded with NaN, which no kernel may use.
  TensorView random_matrix(std::int64_t height, std::int64_t width) {
    const TensorView matrix = tensors.dirty(scenario.dtype, {1, height, (width + 7) / 8 * 8}).slice(2, 0, width);
    copy(matrix, tensors.random(scenario.dtype, {1, height, width}, 1 / std::sqrt(static_cast<float>(width))));
    return matrix;
  }

  // Even ids are read in place, and odd ones are copies.
  Linear make(Options options) {
    const IsaCap cap(GetParam().engine);
    if (options.backend == "auto") options.backend = GetParam().engine.backend;
    options.max_adapters = static_cast<int>(adapters.size());
    options.max_rank = std::ranges::max(scenario.ranks);
    const Device device = device_of(options.backend);
    std::vector<Projection> placed;
    for (const Projection& projection : weights) placed.push_back(tensors.to(device, projection));
    Linear linear = GetParam().adds ? Linear::from_shape({scenario.in, scenario.outs, scenario.dtype, device}, options)
                                    : Linear(placed, options);
    for (int id = 0; id < std::ssize(adapters); ++id) {
      id % 2 == 0 ? linear.adapters().attach(id, on_device(device, adapters[id]))
                  : linear.adapters().replace(id, adapters[id]);
    }
    return linear;
  }

  Adapter on_device(Device device, Adapter adapter) {
    for (Lora& lora : adapter.targets) {
      if (!lora.defined()) continue;
      for (TensorView* factor : {&lora.a, &lora.b}) {
        const TensorView padded = tensors.dirty(factor->dtype, {1, factor->shape[1], factor->strides[1]}, device);
        copy(padded.slice(2, 0, factor->shape[2]), *factor);
        *factor = padded.slice(2, 0, factor->shape[2]);
      }
    }
    return adapter;
  }

  // Returns the values with their margins, which are NaN.
  TensorView lay_out(const TensorView& values, const Layout& layout, Device device) {
    const std::int64_t height = values.shape[0];
    const std::int64_t width = values.shape[1] + 2 * layout.margin;
    const DType dtype = layout.dtype.value_or(values.dtype);
    const TensorView whole = layout.transposed ? tensors.dirty(dtype, {width, height}, device).transpose(0, 1)
                                               : tensors.dirty(dtype, {height, width}, device);
    copy(whole.slice(1, layout.margin, values.shape[1]), values);
    return whole;
  }

  // All outputs side by side, on the host.
  TensorView run(const Linear& linear, const Rows& given, const Layout& layout) {
    const Device device = linear.device();
    LinearBatch batch{lay_out(given.input, layout, device).slice(1, layout.margin, scenario.in),
                      tensors.to(device, given.adapters)};
    const TensorView whole = lay_out(given.base, layout, device);
    const TensorView result = tensors.dirty(whole.dtype, shape_of(given.base));
    std::int64_t first = 0;
    for (std::size_t i = 0; i < scenario.outs.size(); first += scenario.outs[i++]) {
      batch.outputs[i] = whole.slice(1, layout.margin + first, scenario.outs[i]);
    }
    const std::int64_t tokens = given.input.shape[0];
    if (GetParam().adds) {
      linear.add_update(batch, tensors.workspace(linear.update_workspace_bytes(tokens), device));
    } else {
      linear.forward(batch, tensors.workspace(linear.workspace_bytes(tokens), device));
    }
    for (const std::int64_t begin : {std::int64_t{0}, layout.margin + columns}) {
      if (layout.margin == 0) break;
      const TensorView margin = whole.slice(1, begin, layout.margin);
      EXPECT_TRUE(std::ranges::all_of(values_of(margin), [](float value) { return std::isnan(value); }))
          << "it wrote beside the outputs";
    }
    copy(result, whole.slice(1, layout.margin, columns));
    return result;
  }
  TensorView run(const Linear& linear, const Rows& given) { return run(linear, given, Layout()); }

  TensorView pick(const TensorView& from, const Ids& tokens) {
    const TensorView picked = tensors.dirty(from.dtype, {std::ssize(tokens), from.shape[1]});
    for (std::int64_t i = 0; i < std::ssize(tokens); ++i) copy(picked.select(0, i), from.select(0, tokens[i]));
    return picked;
  }

  Rows pick(const Ids& tokens) {
    Ids picked;
    for (const std::int64_t token : tokens) picked.push_back(ids[token]);
    return {
        pick(rows.input, tokens), pick(rows.base, tokens), {tensors.ids({std::ssize(tokens)}, picked, DType::kI64)}};
  }

  Ids tokens_with(std::int64_t id) const {
    Ids tokens;
    for (std::int64_t token = 0; token < scenario.tokens; ++token) {
      if (ids[token] == id) tokens.push_back(token);
    }
    return tokens;
  }

  // The base product and the update both have values of about 1, so one bound serves all but the largest.
  void check_accuracy(const Linear& linear) {
    const Linear reference = make({.backend = "reference"});
    Rows limited = rows;
    Ids limits(scenario.ranks.begin(), scenario.ranks.end());
    for (std::int64_t& limit : limits) limit /= 2;
    limited.adapters.ranks = tensors.ids({std::ssize(limits)}, limits);
    limited.adapters.enabled = tensors.random_ids({std::ssize(limits)}, 0, 1);
    const double bound = !GetParam().engine.rounds_to(scenario.dtype) ? 1e-4
                         : scenario.dtype == DType::kF16              ? 0.02
                                                                      : 0.08;
    for (const Rows& given : {rows, limited}) {
      const std::vector<float> actual = values_of(run(linear, given, {DType::kF32}));
      const std::vector<float> expected = values_of(run(reference, given, {DType::kF32}));
      const auto wrong = std::ranges::mismatch(actual, expected, [&](float a, float b) {
        return std::abs(a - b) <= bound * std::max(1.F, std::abs(b) / 2);
      });
      const std::int64_t at = wrong.in1 - actual.begin();
      ASSERT_EQ(at, std::ssize(actual)) << "token " << at / columns << ", column " << at % columns << " is "
                                        << *wrong.in1 << ", not " << *wrong.in2;
    }
  }

  void check_batches(const Linear& linear, const TensorView& whole) {
    Ids by_adapter(scenario.tokens);
    std::iota(by_adapter.rbegin(), by_adapter.rend(), 0);
    std::ranges::stable_sort(by_adapter, {}, [&](std::int64_t token) { return ids[token]; });
    for (const Ids& tokens : {by_adapter, Ids{0}, Ids{scenario.tokens - 1}, Ids(257, 0)}) {
      EXPECT_TRUE(same_bits(run(linear, pick(tokens)), pick(whole, tokens))) << "in a batch of " << tokens.size();
    }

    Ids request_ids(adapters.size() + 1);
    std::iota(request_ids.begin(), request_ids.end(), -1);
    Ids starts{0};
    for (const std::int64_t id : request_ids) starts.push_back(starts.back() + std::ranges::count(ids, id));
    Rows requests = pick(by_adapter);
    requests.adapters = {.seg_indptr = tensors.ids({std::ssize(starts)}, starts),
                         .req_to_lora = tensors.ids({std::ssize(request_ids)}, request_ids)};
    const std::size_t cap = linear.workspace_bytes(std::max<std::int64_t>(scenario.tokens / 3, 1)) + 4096;
    const Linear capped = make({.threads = 2, .max_workspace_bytes = cap});
    EXPECT_LE(capped.workspace_bytes(scenario.tokens), cap);
    EXPECT_TRUE(same_bits(run(capped, requests), pick(whole, by_adapter))) << "by request, in chunks, on two threads";
  }

  // With two SMs, each block of the fused product takes several tiles.
  void check_tiles(const TensorView& whole) {
    if (GetParam().engine.backend != "cuda" || GetParam().adds || !scenario.codings.empty()) return;
    for (const char* tile : {"8x8", "24x40", "64x128", "104x80", "128x192", "128x256"}) {
      SCOPED_TRACE(tile);
      const ScopedVariable forced("MOIETY_CUDA_LINEAR_TILE", tile);
      Linear linear = make({.max_sms = 2});
      EXPECT_TRUE(same_bits(run(linear, rows), whole));
      EXPECT_TRUE(same_bits(pick(run(linear, {rows.input, rows.base}), tokens_with(-1)), pick(whole, tokens_with(-1))))
          << "without ids";
      check_isolation(linear, whole);
    }
  }

  void check_layouts(const Linear& linear, const TensorView& whole) {
    for (const Layout& layout :
         {Layout{DType::kF32}, Layout{.transposed = true}, Layout{.margin = 1}, Layout{.margin = 8}}) {
      EXPECT_TRUE(same_bits(tensors.clone(run(linear, rows, layout), scenario.dtype), whole))
          << "f32 " << layout.dtype.has_value() << ", transposed " << layout.transposed << ", margin " << layout.margin;
    }
  }

  void check_isolation(Linear& linear, const TensorView& whole) {
    Rows spoiled = rows;
    spoiled.input = tensors.clone(rows.input, scenario.dtype);
    fill(spoiled.input.select(0, 0).slice(0, scenario.in - 1, 1), NAN);
    EXPECT_TRUE(spoils_only(run(linear, spoiled), whole, {0})) << "with NaN in a token";

    Ids bad = ids;
    bad.back() = std::ssize(adapters);
    spoiled = {rows.input, rows.base, {tensors.ids({scenario.tokens}, bad)}};
    if (linear.device().kind == DeviceKind::kCpu) {
      EXPECT_TRUE(throws("no adapter is loaded with that id", [&] { run(linear, spoiled); }));
    } else {
      EXPECT_TRUE(spoils_only(run(linear, spoiled), whole, {scenario.tokens - 1})) << "with a bad id";
      EXPECT_EQ(linear.take_faults(), kBadAdapterId);
    }

    // A sum with zero would change this NaN's bits, and the sign of this zero.
    for (const TensorView& base :
         {tensors.dirty(scenario.dtype, shape_of(whole)), tensors.filled(scenario.dtype, shape_of(whole), -0.F)}) {
      if (!GetParam().adds || tokens_with(-1).empty()) break;
      const TensorView result = run(linear, {rows.input, base, rows.adapters});
      EXPECT_TRUE(same_bits(pick(result, tokens_with(-1)), pick(base, tokens_with(-1)))) << "without an adapter";
    }

    const Adapter attached = on_device(linear.device(), adapters[0]);
    linear.adapters().attach(0, attached);
    fill(attached.targets[0].b, NAN);
    EXPECT_TRUE(spoils_only(run(linear, rows), whole, tokens_with(0))) << "with NaN in an adapter";
  }

  const LinearScenario& scenario = GetParam().scenario;
  const std::int64_t columns = std::accumulate(scenario.outs.begin(), scenario.outs.end(), std::int64_t{0});
  Tensors tensors;
  std::vector<Projection> weights;
  std::vector<Adapter> adapters;
  Ids ids;
  Rows rows;
};

TEST_P(LinearProperties, Hold) {
  Linear linear = make({.threads = 1});
  const TensorView whole = run(linear, rows);
  check_accuracy(linear);
  check_batches(linear, whole);
  check_tiles(whole);
  check_layouts(linear, whole);
  check_isolation(linear, whole);
}

INSTANTIATE_TEST_SUITE_P(, LinearProperties, testing::ValuesIn(linear_cases()), [](const auto& info) {
  return info.param.engine.name() + (info.param.adds ? "_add_update_" : "_forward_") + info.param.scenario.name;
});

}  // namespace
}  // namespace moiety::test
