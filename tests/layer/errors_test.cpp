// Bad arguments get a message with their name and their values.
#include <cmath>
#include <functional>

#include "layer/scene.hpp"
#include "moiety/detail/ids.hpp"

namespace moiety::test {
namespace {

class BadIds : public SceneTest {
 protected:
  // The host throws before it writes. A GPU sets `fault`, and gives NaN in `rows` and else what `without` gives.
  template <class Rig, class Call>
  void expect_refused(Rig& rig, Call bad, const Call& without, const std::string& message,
                      const std::function<std::uint32_t()>& take_faults, std::uint32_t fault,
                      const Shape& rows = {15}) {
    bad.output = tensors.dirty(DType::kF32, {16, 256}, device());
    if (device().kind == DeviceKind::kCpu) {
      EXPECT_TRUE(throws(message, [&] { rig.run(bad); }));
      EXPECT_TRUE(same_bits(bad.output, tensors.dirty(DType::kF32, {16, 256})));
    } else {
      rig.run(bad);
      EXPECT_EQ(take_faults(), fault) << message;
      EXPECT_TRUE(spoils_only(bad.output, rig.run(without), rows)) << message;
      rig.run(bad);
      synchronize(device());
      EXPECT_TRUE(throws("an earlier call of this layer", [&] { rig.run(without); })) << message;
      EXPECT_TRUE(nan_rows(rig.run(without)).empty()) << "it throws only once";
    }
    EXPECT_EQ(take_faults(), 0U);
  }

  Routing with_last_id(std::int64_t id) {
    std::vector<std::int64_t> ids = ids_of(batch.routing.ids);
    ids.back() = id;
    return {tensors.ids({16, 2}, ids, DType::kI64), batch.routing.weights};
  }
};

TEST_P(BadIds, OfExperts) {
  ExpertsRig rig = make_rig();
  LayerRig layer = make_layer();
  for (const std::int64_t id : {8L, -2L, 1L << 32}) {
    const std::string message = ".ids: token 15 has expert id " + std::to_string(id) + "; expected -1 to 7";
    expect_refused<ExpertsRig, Batch>(
        rig, {batch.input, with_last_id(id)}, {batch.input, with_last_id(-1)}, "routing" + message,
        [&] { return rig.experts.take_faults(); }, kBadExpertId);
    expect_refused<LayerRig, LayerBatch>(
        layer, {.input = batch.input, .replay = with_last_id(id)}, {.input = batch.input, .replay = with_last_id(-1)},
        "replay" + message, [&] { return layer.layer.take_faults(); }, kBadExpertId);
  }
  const TensorView map = tensors.ids({9}, {0, 1, 2, 3, 4, 5, 6, 7, 8});
  expect_refused<ExpertsRig, Batch>(
      rig, {.input = batch.input, .routing = with_last_id(8), .expert_map = map}, {batch.input, with_last_id(-1)},
      "expert_map: entry 8 is 8; expected -1 to 7", [&] { return rig.experts.take_faults(); }, kBadExpertId);
}

TEST_P(BadIds, InHostMemoryAreFoundBeforeTheCall) {
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  pool.replace(3, make_adapter());
  const auto ids = [&](const Shape& shape, const std::vector<std::int64_t>& values) {
    return tensors.ids(shape, values, DType::kI64);
  };
  using namespace detail;
  check_host_adapter_ids(pool, ids({2}, {3, -1}), false);
  check_host_segments(ids({3}, {0, 0, 4}), 4);
  check_host_expert_ids("routing", ids({1, 2}, {7, -1}), 8);
  check_host_expert_map(ids({2}, {7, -1}), 8);
  check_host_slab_counts(ids({2}, {0, 4}), 4);

  EXPECT_TRUE(throws("adapter ids: token 1 has adapter id 2, but no adapter is loaded", [&] {
    check_host_adapter_ids(pool, ids({2}, {3, 2}), false);
  }));
  EXPECT_TRUE(throws("req_to_lora: request 0 has adapter id 4294967299",
                     [&] { check_host_adapter_ids(pool, ids({1}, {(1L << 32) + 3}), true); }));
  EXPECT_TRUE(throws("seg_indptr: entry 1 is 5", [&] { check_host_segments(ids({2}, {0, 5}), 4); }));
  EXPECT_TRUE(throws("replay.ids: token 1 has expert id 8; expected -1 to 7", [&] {
    check_host_expert_ids("replay", ids({2, 2}, {0, 1, 2, 8}), 8);
  }));
  EXPECT_TRUE(throws("expert_map: entry 1 is -2", [&] { check_host_expert_map(ids({2}, {0, -2}), 8); }));
  EXPECT_TRUE(throws("slab_counts: entry 1 is 5; expected 0 to the capacity, 4", [&] {
    check_host_slab_counts(ids({2}, {0, 5}), 4);
  }));
}

TEST_P(BadIds, OfAdapters) {
  const std::pair<int, const char*> causes[] = {{1, "token 1 has adapter id 1, but no adapter is loaded with that id"},
                                                {256, "adapter id 256, but no adapter is loaded"},
                                                {-2, "adapter id -2"}};
  for (const bool as_hooks : {false, true}) {
    options.adapters_as_hooks = as_hooks;
    ExpertsRig rig = make_rig();
    rig.experts.adapters().load(make_adapter(8, {Target::kDown}));
    rig.experts.adapters().unload(rig.experts.adapters().load(make_adapter(8, {Target::kDown})));
    for (const auto& [id, message] : causes) {
      expect_refused(rig, using_adapters({0, id}), using_adapters({0, -1}), message,
                     [&] { return rig.experts.take_faults(); }, kBadAdapterId, {1, 3, 5, 7, 9, 11, 13, 15});
    }
  }
}

TEST_P(BadIds, OfSegments) {
  const TensorView adapters = tensors.ids({4}, {0, -1, 0, -1});
  const auto with = [&](const Shape& seg_indptr) {
    return LayerBatch{batch.input, {.seg_indptr = tensors.ids({5}, seg_indptr), .req_to_lora = adapters}};
  };
  for (const bool as_hooks : {false, true}) {
    options.adapters_as_hooks = as_hooks;
    LayerRig rig = make_layer();
    rig.layer.adapters().load(make_layer_adapter());
    const auto expect = [&](const Shape& bad, const Shape& good, const Shape& rows) {
      expect_refused(
          rig, with(bad), with(good), "seg_indptr: entry", [&] { return rig.layer.take_faults(); }, kBadAdapterId,
          rows);
    };
    expect({0, 6, 4, 12, 16}, {0, 4, 4, 12, 16}, {4, 5});
    expect({0, 4, 8, 13, 99}, {0, 4, 8, 13, 16}, {13, 14, 15});
    expect({-1, 2, 8, 12, 16}, {0, 2, 8, 12, 16}, {0, 1});
    expect({0, 4, 8, 16, 20}, {0, 4, 8, 16, 16}, {});
  }
}

TEST_P(BadIds, OfAdaptersWithoutAPool) {
  options.max_adapters = 0;
  LayerRig rig = make_layer();
  expect_refused<LayerRig, LayerBatch>(rig, {batch.input, in_turn({0, -1, -1, -1})}, {batch.input}, "max_adapters = 0",
                                       [&] { return rig.layer.take_faults(); }, kBadAdapterId, {0, 4, 8, 12});
  EXPECT_TRUE(throws("max_adapters is 0", [&] { rig.layer.adapters().load({}); }));
}

MOIETY_ON_EVERY_BACKEND(BadIds);

// These checks come before any back end.
class BadArguments : public SceneTest {
 protected:
  struct Parts {
    LayerConfig config;
    LayerWeights weights;
    LayerOptions options;
  };
  template <class Arguments>
  struct Mistake {
    const char* message;
    std::function<void(Arguments&)> make;
    ErrorCode code = ErrorCode::kInvalidArgument;
  };

  template <class Arguments, class Use>
  static void expect_refused(const Arguments& valid, Use use, const std::vector<Mistake<Arguments>>& mistakes) {
    EXPECT_NO_THROW(use(valid));
    for (const Mistake<Arguments>& mistake : mistakes) {
      Arguments arguments = valid;
      mistake.make(arguments);
      EXPECT_TRUE(throws(
          mistake.message, [&] { use(arguments); }, mistake.code))
          << mistake.message;
    }
  }

  TensorView floats(const Shape& shape) { return tensors.filled(DType::kBF16, shape, 0); }
  TensorView ids(const Shape& shape) { return tensors.random_ids(shape, 0, 0); }
};

TEST_P(BadArguments, ToALayer) {
  set_scene({.shared_width = 40, .shared_gate = true});
  expect_refused<Parts>(
      {{{}, config}, weights, options}, [](const Parts& p) { Layer(p.config, p.weights, p.options); },
      {{"top_k: expected 1 to 32, got 0", [](Parts& p) { p.config.experts.top_k = 0; }},
       {"top_k: it is 9, but the router chooses among 8", [](Parts& p) { p.config.experts.top_k = 9; }},
       {"top_k: it is 2, but the router chooses among 1", [](Parts& p) { p.config.router.groups = 8; }},
       {"8 experts do not split into 3 groups", [](Parts& p) { p.config.router.groups = 3; }},
       {"router.top_groups: expected 1 to 1, got 2", [](Parts& p) { p.config.router.top_groups = 2; }},
       {"has no top two",
        [](Parts& p) {
          p.config.router = {Scoring::kSigmoid, false, 8, 2, GroupScore::kTopTwoSum};
        }},
       {"SparseMixer takes neither",
        [](Parts& p) {
          p.config.router = {Scoring::kSparseMixer, false, 2};
        },
        ErrorCode::kUnsupported},
       {"router.soft_cap: expected a positive number, or 0 for none, got -1",
        [](Parts& p) { p.config.router.soft_cap = -1; }},
       {"activation.limit", [](Parts& p) { p.config.experts.activation.limit = NAN; }},
       {"routed_scaling_factor", [](Parts& p) { p.config.experts.routed_scaling_factor = INFINITY; }},
       {"no place for the shared expert", [](Parts& p) { p.config.experts.no_combine = true; }},
       {"routed.down.weight: expected a tensor of shape [any, any, any], got none",
        [](Parts& p) { p.weights.routed = {}; }},
       {"routed.up.weight: expected shape [8, 128, 256], got [8, 256, 128]",
        [](Parts& p) { p.weights.routed.up = p.weights.routed.down; }},
       {"routed.gate.weight: it is f16, but routed.down.weight is bf16",
        [](Parts& p) { p.weights.routed.gate.weight.dtype = DType::kF16; }},
       {"routed.down.bias: expected shape [8, 256], got [256]",
        [&](Parts& p) { p.weights.routed.down.bias = floats({256}); }},
       {"shared.up.weight: it is on cuda:1, but the layer is on cpu",
        [](Parts& p) { p.weights.shared.up.weight.device = Device::parse("cuda:1"); }},
       {"must both have a gate", [](Parts& p) { p.weights.shared.gate = {}; }, ErrorCode::kUnsupported},
       {"router.shared_gate: the layer has no shared expert", [](Parts& p) { p.weights.shared = {}; }},
       {"router.weight: its shape is [8, 256], but its address is null",
        [](Parts& p) { p.weights.router.weight.data = nullptr; }},
       {"latent_out.weight: expected a tensor",
        [&](Parts& p) {
          p.weights.latent_in.weight = floats({1, 256, 256});
        }},
       {"local_experts: expected 0 to 7, got 8", [](Parts& p) { p.options.local_experts = {8}; }},
       {"expert 1 is listed twice",
        [](Parts& p) {
          p.options.local_experts = {1, 1};
        }},
       {"it holds 8 experts, but local_experts has 2",
        [](Parts& p) {
          p.options.local_experts = {1, 2};
        }},
       {"threads: expected 0 to 1024, got -1", [](Parts& p) { p.options.threads = -1; }},
       {"max_rank: expected 1 to 1024, got 1025", [](Parts& p) { p.options.max_rank = 1025; }},
       {"no back end 'tpu'; choose from auto, cuda, cuda-sm80, cpu", [](Parts& p) { p.options.backend = "tpu"; }},
       {"the back end 'cuda' cannot run this layer: ", [](Parts& p) { p.options.backend = "cuda"; },
        ErrorCode::kUnsupported}});
}

TEST_P(BadArguments, ToTheExpertsForward) {
  ExpertsRig rig = make_rig();
  rig.experts.adapters().load({});
  const Workspace workspace = tensors.workspace(rig.experts.workspace_bytes(16));
  const TensorView buffer = floats({17, 300});
  batch.output = floats({16, 256});
  const auto requests = [&](const std::vector<std::int64_t>& starts) {
    return AdapterChoice{.seg_indptr = tensors.ids({std::ssize(starts)}, starts), .req_to_lora = ids({2})};
  };
  const auto shifted = [&](Batch& b, int row, int column) {
    b.input = buffer.slice(0, 0, 16).slice(1, 0, 256);
    b.output = buffer.slice(0, row, 16).slice(1, column, 256);
  };
  expect_refused<Batch>(
      batch, [&](const Batch& b) { rig.experts.forward(b, workspace); },
      {{"input: expected shape [any, 256], got [16, 255]",
        [&](Batch& b) {
          b.input = floats({16, 255});
        }},
       {"input: expected f32, f16 or bf16, got i32",
        [&](Batch& b) {
          b.input = ids({16, 256});
        }},
       {"is not aligned for bf16", [](Batch& b) { b.input.data = static_cast<char*>(b.input.data) + 1; }},
       {"output: expected a tensor of shape [16, 256], got none", [](Batch& b) { b.output = {}; }},
       {"output: cannot be written", [&](Batch& b) { b.output = floats({256}).repeat(0, 16); }},
       {"output: it overlaps input", [&](Batch& b) { shifted(b, 1, 0); }},
       {"output: it overlaps input", [&](Batch& b) { shifted(b, 0, 44); }},
       {"routing.ids: expected shape [16, 2], got [16, 3]",
        [&](Batch& b) {
          b.routing.ids = ids({16, 3});
        }},
       {"routing.ids: expected i32 or i64, got f32", [](Batch& b) { b.routing.ids = b.routing.weights; }},
       {"adapter ids: expected shape [16], got [15]", [&](Batch& b) { b.adapters.ids = ids({15}); }},
       {"but not both",
        [&](Batch& b) {
          b.adapters = {ids({16}), ids({2}), ids({1})};
        }},
       {"req_to_lora: expected a tensor", [&](Batch& b) { b.adapters.seg_indptr = ids({2}); }},
       {"seg_indptr: expected shape [3], got [2]",
        [&](Batch& b) {
          b.adapters = requests({0, 16});
        }},
       {"seg_indptr: entry 2 is 8; expected 9 to 16",
        [&](Batch& b) {
          b.adapters = requests({0, 9, 8});
        }},
       {"seg_indptr: entry 2 is 17",
        [&](Batch& b) {
          b.adapters = requests({0, 9, 17});
        }},
       {"expert_map: it is empty", [&](Batch& b) { b.expert_map = ids({0}); }},
       {"no shared expert", [&](Batch& b) { b.shared_weights = floats({16}); }}});
  EXPECT_TRUE(throws("workspace: 16 tokens need " + std::to_string(workspace.bytes) + " bytes", [&] {
    rig.experts.forward(batch, {workspace.data, workspace.bytes - 1});
  }));
  EXPECT_TRUE(throws("the number of tokens", [&] { rig.experts.workspace_bytes(-1); }));
  EXPECT_TRUE(throws("the number of tokens", [&] { rig.experts.workspace_bytes(1L << 40); }));
}

TEST_P(BadArguments, ToALayersForward) {
  LayerRig rig = make_layer();
  expect_refused<LayerBatch>(
      {.input = batch.input, .output = floats({16, 256})}, [&](const LayerBatch& b) { rig.layer.forward(b); },
      {{"router_logits: expected shape [16, 8]",
        [&](LayerBatch& b) {
          b.router_logits = floats({16, 9});
        }},
       {"replay.weights: expected a tensor", [&](LayerBatch& b) { b.replay.ids = batch.routing.ids; }},
       {"record.ids: expected shape [16, 2]",
        [&](LayerBatch& b) {
          b.record.ids = ids({2, 16});
        }},
       {"give one or the other", [&](LayerBatch& b) {
          std::tie(b.replay, b.router_logits) = std::pair(batch.routing, floats({16, 8}));
        }}});
  EXPECT_TRUE(throws("record: route needs", [&] { rig.layer.route({batch.input}, {}); }));
  EXPECT_TRUE(throws(
      "made from tensors", [&] { rig.layer.load_adapter("adapter"); }, ErrorCode::kUnsupported));
}

TEST_P(BadArguments, ToThePool) {
  options.max_rank = 8;
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  expect_refused<Adapter>(
      make_adapter(8, {Target::kUp}), [&](const Adapter& adapter) { pool.replace(0, adapter); },
      {{"adapter.router: this layer has no router matrix", [&](Adapter& a) { a = make_layer_adapter(); }},
       {"adapter.up: its rank is 9; expected 1 to the layer's max_rank of 8",
        [&](Adapter& a) { a = make_adapter(9, {Target::kUp}); }},
       {"adapter.up.a: expected shape [8, any, 256], got [4, 8, 256]",
        [&](Adapter& a) {
          a[Target::kUp].a = floats({4, 8, 256});
        }},
       {"adapter.up.b: expected a tensor of shape [8, 128, 8], got none", [](Adapter& a) { a[Target::kUp].b = {}; }},
       {"adapter.up.a: its shape is [8, 8, 256], but its address is null",
        [](Adapter& a) { a[Target::kUp].a.data = nullptr; }},
       {"adapter.up.scale: expected a finite number, got nan", [](Adapter& a) { a[Target::kUp].scale = NAN; }}});
  EXPECT_TRUE(throws("adapter id: expected 0 to 255, got 256", [&] { pool.replace(256, {}); }));
  EXPECT_TRUE(throws("adapter id: expected 0 to 255, got -1", [&] { pool.attach(-1, {}); }));
  EXPECT_TRUE(throws("no adapter is loaded with id 3", [&] { pool.unload(3); }));
}

MOIETY_ON_BACKENDS(BadArguments, "cpu");

}  // namespace
}  // namespace moiety::test
