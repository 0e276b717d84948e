// Parts of a layer, all in this process, against the whole.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <limits>
#include <numeric>

#include "formats/drafts.hpp"
#include "formats/model/layer_spec.hpp"
#include "layer/scene.hpp"
#include "support/quantized.hpp"
#include "support/thread_ranks.hpp"

namespace moiety::test {
namespace {

// Expert groups of tensor ranks, which all get the same tokens.
struct Grid {
  int expert_groups = 1;
  int tensor_ranks = 1;
  bool fully_sharded = false;

  std::vector<LoadOptions> parts(const std::string& backend, std::int64_t experts, LoadOptions options = {}) const {
    options.backend = backend;
    options.threads = 1;
    options.max_rank = 20;
    std::vector<LoadOptions> all;
    for (int group = 0; group < expert_groups; ++group) {
      const Range held = Cut{group, expert_groups}.of(experts);
      options.local_experts.resize(held.count);
      std::iota(options.local_experts.begin(), options.local_experts.end(), held.begin);
      const auto meeting = std::make_shared<Meeting>();
      for (int rank = 0; rank < tensor_ranks; ++rank) {
        options.shard = {rank, tensor_ranks};
        if (expert_groups > 1) options.shared_shard = {static_cast<int>(all.size()), expert_groups * tensor_ranks};
        if (fully_sharded) {
          options.adapter_group = std::make_shared<ThreadRank>(rank, tensor_ranks, device_of(backend), meeting);
        }
        all.push_back(options);
      }
    }
    return all;
  }
};

class Parts {
 public:
  Parts(const std::vector<LoadOptions>& all, const std::function<LayerRig(const LoadOptions&)>& load) {
    for (const LoadOptions& options : all) rigs.push_back(load(options));
  }
  Parts(const std::vector<LoadOptions>& all, const fs::path& model, int layer = 1)
      : Parts(all, [&](const LoadOptions& options) { return LayerRig(Layer::load(model, layer, options)); }) {}

  void load(const Adapter& whole, int id = 0) {
    for (LayerRig& rig : rigs) rig.layer.adapters().replace(id, rig.layer.part_of(whole));
  }

  /// The sum of their outputs.
  TensorView run(const LayerBatch& batch) {
    std::vector<std::future<TensorView>> outputs;
    outputs.reserve(rigs.size());
    for (LayerRig& rig : rigs) outputs.push_back(std::async(std::launch::async, [&] { return rig.run(batch); }));
    std::vector<float> sum(batch.input.elements());
    for (auto& output : outputs) std::ranges::transform(sum, values_of(output.get()), sum.begin(), std::plus<>());
    return tensors_.floats(shape_of(batch.input), sum);
  }

  /// `whole` is on the reference back end.
  void expect_like(LayerRig& whole, const LayerBatch& batch, double tolerance = kTolerance) {
    const bool exact = rigs.front().layer.backend() == "reference";
    const LayerBatch plain{.input = batch.input, .replay = batch.replay};
    const TensorView actual = run(batch);
    const TensorView expected = whole.run(batch);
    EXPECT_LE(token_error(actual, expected), exact ? 1e-5 : tolerance);
    if (!batch.adapters.ids.defined()) return;
    const TensorView expected_base = whole.run(plain);
    EXPECT_GT(token_error(expected, expected_base), 0.05) << "the adapters must matter";
    EXPECT_LE(effect_error(actual, run(plain), expected, expected_base), exact ? 1e-4 : kEffectTolerance);
  }

  std::vector<LayerRig> rigs;

 private:
  Tensors tensors_;
};

class ShardedCase : public OnEveryCase {
 protected:
  void expect_like_whole(const Grid& grid) {
    LayerRig whole = given.load("reference");
    Parts parts(grid.parts(backend(), whole.layer.weights().routed.experts()),
                [&](const LoadOptions& options) { return given.load(backend(), options); });
    parts.expect_like(whole, given.batch());
    EXPECT_LE(token_error(parts.run(given.batch()), given.output), kTolerance);
  }
};

TEST_P(ShardedCase, SlicesAddUp) { expect_like_whole({.tensor_ranks = 3}); }
TEST_P(ShardedCase, SlicesOfUnevenExpertGroupsAddUp) { expect_like_whole({.expert_groups = 3, .tensor_ranks = 2}); }
TEST_P(ShardedCase, FullyShardedAdaptersAddUp) { expect_like_whole({.tensor_ranks = 3, .fully_sharded = true}); }
MOIETY_ON_EVERY_CASE(ShardedCase);

// The last count leaves slices of one or two channels, which cut bytes and words.
TEST(Slices, HoldTheWholeLayersValuesOnce) {
  Tensors tensors;
  for (const std::string& name : case_names()) {
    if (!name.starts_with("quant_")) continue;
    const std::vector<int> local{1};
    const LoadedLayer all = formats::load_layer({.folder = model_of(name), .local_experts = local});
    const ExpertWeights* whole = &all.weights.routed;
    const int width = static_cast<int>(whole->width());
    const TensorView matrices[] = {dequantized(tensors, whole->up).select(0, 0),
                                   dequantized(tensors, whole->down).select(0, 0)};
    for (const int count : {2, 5, width / 2 + 1}) {
      std::vector<int> holders(width);
      for (int index = 0; index < count; ++index) {
        const LoadedLayer part = formats::load_layer(
            {.folder = model_of(name), .local_experts = local, .slices = {.routed = {index, count, 32}}});
        const ExpertWeights& routed = part.weights.routed;
        const formats::Window up = part.spec->windows_of(Target::kUp)[0];
        const formats::Window down = part.spec->windows_of(Target::kDown)[0];
        std::vector<Tensor> kept;
        ASSERT_TRUE(
            same_bits(dequantized(tensors, routed.up).select(0, 0), window_of(matrices[0], up, kept).in_memory(kept)) &&
            same_bits(dequantized(tensors, routed.down).select(0, 0),
                      window_of(matrices[1], down, kept).in_memory(kept)))
            << name << ", slice " << index << " of " << count;
        EXPECT_FALSE(routed.down.quantization.group_index.defined());
        for (std::int64_t place = 0; place < up.rows.size(); ++place) ++holders[up.rows[place]];
      }
      EXPECT_EQ(holders, std::vector(width, 1)) << name;
    }
  }
}

// Checkpoints with E = 8, k = 2 and H = 256, and 16 tokens.
class ShardTest : public SceneTest {
 protected:
  const fs::path& save(std::int64_t width, std::optional<QuantizeOptions> rounding = {}, bool zero_down = false) {
    set_scene({.width = width});
    if (zero_down) fill(weights.routed.down.weight, 0);
    draft_.set(text(R"("hidden_size": 256, "moe_intermediate_size": {}, "num_experts_per_tok": 2)", width));
    draft_.tensors = {{kBlock + "gate.weight", weights.router.weight}};
    put("gate_proj", weights.routed.gate.weight, rounding);
    put("up_proj", weights.routed.up.weight, rounding);
    put("down_proj", weights.routed.down.weight, rounding);
    if (rounding && rounding->format == WeightFormat::kFp8) {
      draft_.set(R"("quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]})");
    } else if (rounding) {
      draft_.set(R"("quantization_config": {"quant_method": "compressed-tensors", "format": "pack-quantized",
        "config_groups": {"all": {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}}}})");
    }
    return draft_.save();
  }

  static LayerRig whole_of(const fs::path& model, const Adapter& adapter, int layer = 1, LoadOptions options = {}) {
    options.backend = "reference";
    LayerRig rig(Layer::load(model, layer, options));
    rig.layer.adapters().load(adapter);
    return rig;
  }

  LayerBatch mixed() { return {.input = batch.input, .adapters = in_turn({0, -1, 0}), .replay = batch.routing}; }

  Parts expect_like_whole(const fs::path& model, const Grid& grid, const Adapter& adapter,
                          const LoadOptions& with = {}) {
    Parts parts(grid.parts(backend(), 8, with), model);
    parts.load(tensors.to(device(), adapter));
    LayerRig whole = whole_of(model, adapter, 1, with);
    parts.expect_like(whole, mixed());
    return parts;
  }

 private:
  void put(const std::string& module, const TensorView& stack, std::optional<QuantizeOptions> rounding) {
    if (rounding) rounded_.push_back(quantize(stack, *rounding));
    for (int expert = 0; expert < 8; ++expert) {
      const std::string name = text("{}experts.{}.{}.weight", kBlock, expert, module);
      const TensorView codes = (rounding ? rounded_.back().weight.view() : stack).select(0, expert);
      const bool packed = codes.dtype == DType::kU8;
      draft_.tensors[packed ? name + "_packed" : name] =
          packed ? TensorView::contiguous(codes.data, DType::kI32, {}, {codes.shape[0], codes.shape[1] / 4}) : codes;
      if (rounding) draft_.tensors[name + "_scale"] = rounded_.back().scales.view().select(0, expert);
    }
  }

  Draft draft_{model_of("qwen3_moe")};
  std::vector<QuantizedProjection> rounded_;
};

TEST_P(ShardTest, TheSumHoldsDownsUpdateOnce) {
  const fs::path& model = save(128, {}, true);
  const Adapter adapter = make_adapter(8, {Target::kDown});
  LayerRig whole = whole_of(model, adapter);
  const LayerBatch adapted{.input = batch.input, .adapters = in_turn({0}), .replay = batch.routing};
  for (const Grid& grid : {Grid{1, 2}, Grid{1, 4}, Grid{1, 2, true}, Grid{1, 4, true}}) {
    Parts parts(grid.parts(backend(), 8), model);
    parts.load(adapter);
    EXPECT_LE(token_error(parts.run(adapted), whole.run(adapted)), kTolerance);
  }
}

TEST_P(ShardTest, AdaptersAreSlicedByTheRankWithinTheirGroup) {
  const fs::path& model = save(128);
  for (const bool fully : {false, true}) {
    for (const LayerRig& rig : expect_like_whole(model, {2, 2, fully}, make_adapter()).rigs) {
      EXPECT_EQ(rig.layer.weights().routed.experts(), 4);
      EXPECT_EQ(rig.layer.weights().routed.width(), 64);
    }
  }
}

TEST_P(ShardTest, ASliceMayCutAnFp8Block) {
  const fs::path& model = save(1536, {{WeightFormat::kFp8, 128}});
  const Adapter adapter = make_adapter();
  for (const LayerRig& rig : expect_like_whole(model, {1, 8}, adapter).rigs) {
    EXPECT_EQ(rig.layer.weights().routed.width(), 192);
  }
  if (backend() != "cuda") return;
  LoadOptions rounded;
  rounded.fp8_activations = true;
  LayerRig whole = whole_of(model, adapter);
  for (const int ranks : {8, 16}) {
    Parts parts(Grid{1, ranks}.parts(backend(), 8, rounded), model);
    parts.load(adapter);
    EXPECT_LE(token_error(parts.run(mixed()), whole.run(mixed())), 0.08);
  }
}

TEST_P(ShardTest, ASliceMayCutAnInt4Group) {
  const fs::path& model = save(640, {{WeightFormat::kInt4, 128}});
  for (const LayerRig& rig : expect_like_whole(model, {1, 2}, make_adapter()).rigs) {
    EXPECT_EQ(rig.layer.weights().routed.width(), 320);
  }
}

TEST_P(ShardTest, SlicesThatAreQuantisedAtLoadGetTheWholeLayersValues) {
  const fs::path& model = save(160);
  LoadOptions with;
  for (const QuantizeOptions rounding :
       {QuantizeOptions{WeightFormat::kInt4, 64}, {WeightFormat::kInt8, 0}, {WeightFormat::kFp8, 128}}) {
    with.quantize = rounding;
    expect_like_whole(model, {1, 2}, make_adapter(), with);
  }
}

TEST_P(ShardTest, SharedOuterFactorsStaySharedAndFullShardingDividesAllBytes) {
  const fs::path& model = save(128);
  Adapter outer = make_adapter(16);
  outer[Target::kUp].a = outer[Target::kGate].a = outer[Target::kGate].a.slice(0, 0, 1);
  outer[Target::kDown].b = outer[Target::kDown].b.slice(0, 0, 1);
  const std::size_t outer_bytes = 2 * 16 * 256 * size_of(DType::kBF16);
  const std::size_t inner_bytes = 3 * 8 * 16 * 128 * size_of(DType::kBF16);
  for (const bool fully : {false, true}) {
    for (LayerRig& rig : expect_like_whole(model, {1, 4, fully}, outer).rigs) {
      EXPECT_EQ(rig.layer.adapters().bytes(), outer_bytes / (fully ? 4 : 1) + inner_bytes / 4);
    }
  }
}

TEST_P(ShardTest, FullyShardedAdaptersTakeSwapsRankLimitsAndHooks) {
  const fs::path& model = save(128);
  LoadOptions with;
  // It would double the base alone if it ran before the adapters' terms were there.
  with.hooks.after_gate_up = [](const HookCall& call) {
    std::vector<float> values = values_of(call.values);
    for (float& value : values) value *= 2;
    copy(call.values, TensorView::contiguous(values.data(), DType::kF32, {}, shape_of(call.values)), call.stream);
  };
  Parts parts = expect_like_whole(model, {1, 3, true}, make_adapter(20), with);
  for (const Adapter& next : {make_adapter(1, {Target::kUp}), make_adapter(11)}) {
    parts.load(next);
    LayerRig whole = whole_of(model, next, 1, with);
    LayerBatch limited = mixed();
    limited.adapters.ranks = tensors.ids({1}, {6});
    parts.expect_like(whole, limited);
  }
}

TEST_P(ShardTest, ACallersSlicesAndPoolAreReadInPlace) {
  set_scene({.gated = false, .biased = true, .shared_width = 64, .latent = 96});
  config.weight_on_input = true;
  const Adapter adapter = make_layer_adapter(16, {Target::kUp, Target::kDown, Target::kLatentOut});
  LayerRig whole("reference", {.experts = config}, weights);
  whole.layer.adapters().load(adapter);
  const Adapter placed = tensors.to(device(), adapter);

  Parts parts(Grid{1, 2, true}.parts(backend(), 8), [&](const LoadOptions& part) {
    const auto half = [&](TensorView& view, int axis) { view = view.split(axis, 2).select(axis, part.shard.index); };
    LayerWeights own = weights;
    for (ExpertWeights* experts : {&own.routed, &own.shared}) {
      half(experts->up.weight, 1);
      half(experts->up.bias, 1);
      half(experts->down.weight, 2);
    }
    Adapter factors = placed;
    half(factors[Target::kUp].a, 1);
    half(factors[Target::kUp].b, 1);
    half(factors[Target::kDown].a, 2);
    half(factors[Target::kDown].b, 1);
    LayerRig rig(backend(), {.experts = config}, own, part);
    EXPECT_TRUE(throws(
        "cut the adapter as you cut those", [&] { rig.layer.part_of(adapter); }, ErrorCode::kUnsupported));
    EXPECT_TRUE(throws("adapter.up.a: expected shape [8, 8, 96]", [&] { rig.layer.adapters().load(adapter); }));
    rig.layer.adapters().attach(0, factors);
    return rig;
  });
  parts.expect_like(whole, mixed());
}

TEST_P(ShardTest, TensorsFollowActOrderAndAnyChoiceOfExperts) {
  const Case given("quant_gptq4_act_order_asym");
  LayerRig whole = given.load("reference");
  const Adapter adapter = random_adapter(tensors, {.routed = whole.layer.weights().routed}, 4);
  whole.layer.adapters().replace(0, adapter);
  std::vector<LoadOptions> all = Grid{2, 2}.parts(backend(), 4);
  for (int rank = 0; rank < 4; ++rank) all[rank].local_experts = rank < 2 ? std::vector{3, 0} : std::vector{1, 2};
  Parts parts(all, given.folder / "model", given.layer);
  parts.load(tensors.to(device(), adapter));
  parts.expect_like(whole, {.input = given.input, .adapters = {tensors.random_ids(shape_of(given.adapter_ids), 0, 0)}});
}

MOIETY_ON_EVERY_BACKEND(ShardTest);

TEST(Slices, BadOptionsAreRefusedWithTheirSizes) {
  const auto loading = [](const std::function<void(LoadOptions&)>& set) {
    return [set] {
      LoadOptions options;
      options.backend = "reference";
      set(options);
      Layer::load(model_of("qwen3_moe"), 1, options);
    };
  };
  const auto group = std::make_shared<ThreadRank>(1, 2, Device());
  EXPECT_TRUE(throws("shard.index: expected 0 to 1, got 2", loading([](auto& it) { it.shard = {2, 2}; })));
  EXPECT_TRUE(throws("shared_shard.count", loading([](auto& it) { it.shared_shard = {0, 0}; })));
  EXPECT_TRUE(throws("width of 24 cannot be cut into 25 slices", loading([](auto& it) { it.shard = {0, 25}; })));
  EXPECT_TRUE(throws("its rank 1 of 2, but the layer holds slice 0 of 1",
                     loading([&](auto& it) { it.adapter_group = group; })));
  const auto capped = [&](LoadOptions& options) {
    options.shard = {1, 2};
    options.adapter_group = group;
    options.max_workspace_bytes = 1 << 20;
  };
  EXPECT_TRUE(throws("different chunks", loading(capped), ErrorCode::kUnsupported));
}

TEST(Slices, SomeExpertsDoNotAddTheWholeSharedExpertUnasked) {
  LoadOptions options;
  options.backend = "reference";
  options.local_experts = {0, 1};
  const auto load = [&] { Layer::load(model_of("deepseek_v3"), 1, options); };
  EXPECT_TRUE(throws("say which slice of the shared expert", load));
  options.shared_shard = Shard();
  EXPECT_NO_THROW(load());
}

TEST(Slices, OnlyTheOwnPartOfAnAdapterIsKept) {
  Draft draft(adapter_of("qwen3_moe", "per_expert_r5"));
  const float nan = std::numeric_limits<float>::quiet_NaN();
  for (const auto& [name, factor] : draft.tensors) {
    const bool down = name.find("down_proj") != std::string::npos;
    const bool is_a = name.find("lora_A") != std::string::npos;
    const int axis = down && is_a ? 1 : 0;
    const std::int64_t held = down == is_a ? 16 : down ? 32 : 3;  // of I = 24, H = 64 and r = 5
    fill(factor.slice(axis, held, factor.shape[axis] - held), nan);
    if (name.find("experts.2.") == std::string::npos) fill(factor, nan);
  }
  const auto read = [&](int slice) {
    const std::vector<int> local{2};
    const LoadedLayer layer = formats::load_layer({.folder = model_of("qwen3_moe"),
                                                   .index = 1,
                                                   .local_experts = local,
                                                   .slices = {.routed = {slice, 2, 32}, .factors = {slice, 2}}});
    return formats::load_adapter(draft.save(), *layer.spec, {});
  };
  EXPECT_EQ(shape_of(read(0).adapter[Target::kGate].a), (Shape{1, 3, 64}));
  EXPECT_TRUE(refused({"adapter_model.safetensors", "not finite"}, [&] { read(1); }));
}

// How much of a file the kernel holds in memory, once the byte at `touched`, if any, has been read.
std::int64_t cached_bytes(const fs::path& file, std::optional<std::size_t> touched = {}) {
  EXPECT_TRUE(!touched || formats::File(file).read(static_cast<std::int64_t>(*touched), 1)[0] == 0);
  const formats::Descriptor descriptor(open(file.c_str(), O_RDONLY));
  const std::size_t bytes = fs::file_size(file);
  void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, descriptor.number(), 0);
  std::vector<unsigned char> pages(ceil_div(bytes, getpagesize()));
  EXPECT_EQ(mincore(mapped, bytes, pages.data()), 0);
  munmap(mapped, bytes);
  return getpagesize() * std::ranges::count_if(pages, [](unsigned char page) { return (page & 1) != 0; });
}

// The file is one hole, so none of it is in memory until it is read.
TEST(Slices, OnlyTheOwnPartOfACheckpointIsRead) {
  constexpr std::int64_t kMatrix = 16 << 20;
  Draft draft(model_of("qwen3_moe"));
  const fs::path& folder = draft.set(R"("hidden_size": 4096, "moe_intermediate_size": 2048)").save();
  std::string header;
  std::int64_t end = 0;
  const auto add = [&](const std::string& name, const std::string& shape, std::int64_t bytes) {
    header += text(R"({}"{}{}": {{"dtype": "BF16", "shape": [{}], "data_offsets": [{}, {}]}})", end == 0 ? "{" : ", ",
                   kBlock, name, shape, end, end + bytes);
    end += bytes;
  };
  add("gate.weight", "8, 4096", 1 << 16);
  add("experts.gate_up_proj", "8, 4096, 4096", 16 * kMatrix);
  add("experts.down_proj", "8, 4096, 2048", 8 * kMatrix);
  const fs::path file = folder / "model.safetensors";
  write_bytes(file, safetensors_bytes(header + "}"));
  fs::resize_file(file, fs::file_size(file) + end);
  const std::int64_t read_ahead = cached_bytes(file, end - kMatrix / 2);
  if (read_ahead > kMatrix / 8) GTEST_SKIP() << "reading one byte brings " << read_ahead << " into memory";

  LoadOptions options;
  options.backend = "reference";
  options.local_experts = {2, 3};
  options.shard = {1, 4};
  const std::size_t held = Layer::load(folder, 1, options).bytes();
  EXPECT_LE(held, 1.01 * 6 * kMatrix / 4);
  // A slice of down has bytes on every page. Each of the five runs of pages may be overshot at both ends.
  const std::int64_t needed = 4 * kMatrix / 4 + 2 * kMatrix;
  EXPECT_GE(cached_bytes(file), needed);
  EXPECT_LE(cached_bytes(file), needed + 20 * std::max<std::int64_t>(read_ahead, 1 << 20));
}

}  // namespace
}  // namespace moiety::test
