// The C interface must give what the C++ one gives, bit for bit.
#include <algorithm>

#include "c_api/fixture.hpp"
#include "formats/io/safetensors.hpp"
#include "moiety/linear.hpp"
#include "support/quantized.hpp"

namespace moiety::test {
namespace {

MOIETY_ON_EVERY_BACKEND(CInterface);

TEST_P(CInterface, LoadsFilesAndAgreesWithPeft) {
  moiety_layer* loaded = nullptr;
  ASSERT_OK(moiety_layer_load(kModel, 1, &options, &loaded));
  layer.reset(loaded);
  std::int32_t next = 0;
  for (const std::string name : {"fused_from_modules_r2", "fused_r4", "fused_rslora_r3", "per_expert_r5"}) {
    std::int32_t id = -1;
    const std::string folder = "tests/cases/qwen3_moe/adapters/" + name;
    ASSERT_OK(moiety_adapter_load(loaded, MOIETY_DEFAULT, folder.c_str(), nullptr, nullptr, &id));
    EXPECT_EQ(id, next++);
  }
  const formats::SafetensorsFile file("tests/cases/qwen3_moe/expected.safetensors");
  const Tensor rows = file.at("hidden_states").read(device());
  const Tensor adapter_ids = file.at("adapter_ids").read(device());
  batch.input = batch.output = to_c(rows.view());
  batch.adapter_ids = to_c(adapter_ids.view());
  ASSERT_OK(moiety_forward(loaded, &batch, nullptr, 0, nullptr));
  EXPECT_LT(token_error(rows, file.at("output").read()), kTolerance);

  moiety_info info = fresh(moiety_info_init);
  moiety_weights own = fresh(moiety_weights_init);
  ASSERT_OK(moiety_describe(loaded, &info, &config, &own));
  EXPECT_EQ(info.backend, backend());
  EXPECT_EQ(info.adapters, 4);
  EXPECT_GE(info.bytes, 8U * 3 * 64 * 24 * 2);
  EXPECT_EQ(config.top_k, 3);
  EXPECT_EQ(own.routed.down.weight.shape[2], 24);
}

TEST_P(CInterface, ReadsAnAdapterWithoutLoadingIt) {
  const char* folder = "tests/cases/gpt_oss_layouts/adapters/stacked_gate_up_r2";
  moiety_layer* loaded = nullptr;
  ASSERT_OK(moiety_layer_load("tests/cases/gpt_oss_layouts/model", 1, &options, &loaded));
  layer.reset(loaded);
  int notes = 0;
  moiety_adapter_options how = fresh(moiety_adapter_options_init);
  how.note = [](void* count, const char*) { ++*static_cast<int*>(count); };
  how.note_user = &notes;
  moiety_host_adapter* adapter = nullptr;
  ASSERT_OK(moiety_adapter_read(loaded, folder, &how, &adapter));
  std::size_t bytes = 0;
  ASSERT_OK(moiety_adapter_bytes(loaded, adapter->loras, adapter->count, &bytes));
  ASSERT_OK(moiety_adapter_copy(loaded, 0, adapter->loras, adapter->count, nullptr, nullptr));
  moiety_host_adapter_destroy(adapter);
  moiety_info info = fresh(moiety_info_init);
  ASSERT_OK(moiety_describe(loaded, &info, nullptr, nullptr));
  EXPECT_EQ(info.adapter_bytes, bytes);

  const formats::SafetensorsFile file("tests/cases/gpt_oss_layouts/expected.safetensors");
  const auto run = [&](std::int64_t id) {
    const Tensor rows = file.at("hidden_states").read(device());
    batch.input = batch.output = to_c(rows.view());
    batch.adapter_ids = to_c(ids(std::vector(rows.view().shape[0], id)));
    EXPECT_EQ(moiety_forward(loaded, &batch, nullptr, 0, nullptr), MOIETY_OK);
    return rows;
  };
  for (const int order : {MOIETY_GATE_UP_INTERLEAVED, MOIETY_GATE_UP_HALVES}) {
    how.gate_up = order;
    ASSERT_OK(moiety_adapter_load(loaded, 1, folder, &how, nullptr, nullptr));
    EXPECT_EQ(static_cast<bool>(same_bits(run(1), run(0))), order == MOIETY_GATE_UP_HALVES);
  }
  EXPECT_EQ(notes, 0);
  how.pair_order = 2;
  EXPECT_TRUE(fails(moiety_adapter_read(loaded, folder, &how, &adapter), "pair_order"));
  how.pair_order = MOIETY_DEFAULT;
  ASSERT_OK(moiety_layer_load("tests/cases/mixtral/model", 0, &options, &loaded));
  layer.reset(loaded);
  how.gate_up = MOIETY_DEFAULT;
  ASSERT_OK(
      moiety_adapter_load(loaded, 0, "tests/cases/mixtral/adapters/per_expert_w3_only_r1", &how, nullptr, nullptr));
  EXPECT_EQ(notes, 1) << "it has nothing for layer 0";
  EXPECT_TRUE(fails(moiety_adapter_read(loaded, "missing", nullptr, &adapter), "missing", MOIETY_BAD_FILE));
  EXPECT_EQ(adapter, nullptr);
}

TEST_P(CInterface, RefusesWhatWasReadForAnotherLayer) {
  std::array<moiety_layer*, 2> layers{};
  for (const int index : {0, 1})
    ASSERT_OK(moiety_layer_load("tests/cases/qwen3_moe/model", index, &options, &layers[index]));
  moiety_host_adapter* adapter = nullptr;
  ASSERT_OK(moiety_adapter_read(layers[0], "tests/cases/qwen3_moe/adapters/per_expert_r5", nullptr, &adapter));
  const std::vector<moiety_lora> copied(adapter->loras, adapter->loras + adapter->count);
  EXPECT_TRUE(fails(moiety_adapter_copy(layers[1], 0, copied.data(), copied.size(), nullptr, nullptr), "of layer 0"));
  ASSERT_OK(moiety_adapter_copy(layers[0], 0, copied.data(), copied.size(), nullptr, nullptr));
  moiety_host_adapter_destroy(adapter);
  for (moiety_layer* each : layers) moiety_layer_destroy(each);
}

TEST_P(CInterface, UpdatesWeights) {
  ASSERT_OK(make(moiety_layer_create, weights));
  ASSERT_OK(forward());
  const TensorView before = output;
  const std::array targets{to_c(weights.routed.down.weight), to_c(weights.shared.down.weight)};
  std::array values{to_c(tensors.random(DType::kF32, shape_of(weights.routed.down.weight))), to_c(input)};
  EXPECT_TRUE(fails(moiety_update_weights(layer.get(), targets.data(), values.data(), 2, nullptr), "values[1]"));
  ASSERT_OK(forward());
  EXPECT_TRUE(same_bits(output, before));
  ASSERT_OK(moiety_update_weights(layer.get(), targets.data(), values.data(), 1, nullptr));
  ASSERT_OK(forward());
  EXPECT_GT(token_error(output, before), 0.1);
}

TEST_P(CInterface, ListsTheIdsInUse) {
  ASSERT_OK(make_experts());
  for (const int slot : {7, 2, 5}) ASSERT_OK(moiety_adapter_copy(layer.get(), slot, nullptr, 0, nullptr, nullptr));
  std::size_t count = 0;
  ASSERT_OK(moiety_adapter_ids(layer.get(), nullptr, 0, &count));
  EXPECT_EQ(count, 3U);
  std::vector<std::int32_t> listed(4, -1);
  ASSERT_OK(moiety_adapter_ids(layer.get(), listed.data(), 2, &count));
  EXPECT_EQ(listed, (std::vector{2, 5, -1, -1}));
  ASSERT_OK(moiety_adapter_ids(layer.get(), listed.data(), listed.size(), &count));
  EXPECT_EQ(listed, (std::vector{2, 5, 7, -1}));
  EXPECT_TRUE(fails(moiety_adapter_ids(layer.get(), nullptr, 1, &count), "ids: it is null"));
}

TEST_P(CInterface, ReservesAWholeLayersWorkspace) {
  ASSERT_OK(make(moiety_layer_create, weights));
  ASSERT_OK(forward());
  EXPECT_TRUE(fails(moiety_reserve(layer.get(), -1), "tokens"));
  ASSERT_OK(moiety_reserve(layer.get(), 100));
  batch.output = batch.input;
  ASSERT_OK(moiety_forward(layer.get(), &batch, nullptr, 0, nullptr));
  EXPECT_TRUE(same_bits(input, output));
  ASSERT_OK(make_experts());
  EXPECT_TRUE(fails(moiety_reserve(layer.get(), 100), "no workspace of their own"));
}

TEST_P(CInterface, CarriesQuantisedWeightsAndFp8Input) {
  encode_randomly(tensors, host_weights,
                  {coding_called("int4_act_order"), coding_called("int4"), coding_called("fp8_block")});
  weights = tensors.to(device(), host_weights);
  Projection rows{tensors.dirty(DType::kBF16, {1, kTokens, 64})};
  encode_randomly(tensors, rows, coding_called("fp8_row"));
  const Batch scaled{.input = tensors.to(device(), rows.weight.select(0, 0)),
                     .routing = routing,
                     .input_scales = tensors.to(device(), rows.quantization.scales.select(0, 0))};
  batch.input = to_c(scaled.input);
  batch.input_scales = to_c(scaled.input_scales);
  ASSERT_OK(make_experts());
  ASSERT_OK(forward());
  EXPECT_TRUE(same_bits(output, ExpertsRig(backend(), {.top_k = 2}, host_weights).run(scaled)));

  options.fp8_activations = 1;
  EXPECT_TRUE(fails(make_experts(), backend() == "cuda" ? "some are int4" : "weight-only", MOIETY_UNSUPPORTED));
}

TEST_P(CInterface, QuantisesAtLoad) {
  options.quantize = MOIETY_WEIGHTS_INT8;
  options.group_size = 32;
  EXPECT_TRUE(fails(make_experts(), "quantize is for moiety_layer_load"));
  moiety_layer* loaded = nullptr;
  const moiety_status status = moiety_layer_load(kModel, 1, &options, &loaded);
  layer.reset(loaded);
  ASSERT_EQ(status, MOIETY_OK);
  moiety_weights own = fresh(moiety_weights_init);
  ASSERT_OK(moiety_describe(loaded, nullptr, nullptr, &own));
  EXPECT_EQ(own.routed.up.quantization.format, MOIETY_WEIGHTS_INT8);
  EXPECT_EQ(own.routed.up.quantization.scales.shape[2], 2);
}

TEST_P(CInterface, CarriesEveryFieldOfTheConfig) {
  config = {sizeof(config), 3,    MOIETY_ACTIVATION_SILU, 1.702F, 0.75F, 1, 1,
            2.5F,           0,    MOIETY_SCORING_SIGMOID, 1,      4,     2, MOIETY_GROUP_SCORE_TOP_TWO_SUM,
            1.5F,           0.01F};
  ASSERT_OK(make(moiety_layer_create, weights));
  ASSERT_OK(forward());
  LayerRig rig(backend(),
               {{Scoring::kSigmoid, true, 4, 2, GroupScore::kTopTwoSum, 1.5F},
                {3, {ActivationKind::kSilu, 1.702F, 0.75F, 1}, true, 2.5F}},
               host_weights);
  EXPECT_TRUE(same_bits(output, rig.run({.input = input})));

  moiety_config described = fresh(moiety_config_init);
  ASSERT_OK(moiety_describe(layer.get(), nullptr, &described, nullptr));
  EXPECT_EQ(std::string_view(reinterpret_cast<char*>(&described), sizeof(config)),
            std::string_view(reinterpret_cast<char*>(&config), sizeof(config)));
}

TEST_P(CInterface, RecordsAndReplaysRouting) {
  ASSERT_OK(make(moiety_layer_create, weights));
  ASSERT_OK(forward());
  const TensorView routed = output;
  batch.router_logits = to_c(tensors.to(device(), tensors.random(DType::kF32, {kTokens, 8})));
  batch.record_ids = to_c(routing.ids);
  batch.record_weights = to_c(routing.weights);
  const Workspace workspace = tensors.workspace(1 << 24, device());
  ASSERT_OK(moiety_route(layer.get(), &batch, workspace.data, workspace.bytes, nullptr));
  batch.record_ids = batch.record_weights = {};
  ASSERT_OK(forward());
  const TensorView from_logits = output;
  EXPECT_FALSE(same_bits(from_logits, routed));

  batch.router_logits = {};
  batch.expert_ids = to_c(routing.ids);
  batch.expert_weights = to_c(routing.weights);
  ASSERT_OK(forward());
  EXPECT_TRUE(same_bits(output, from_logits));
}

TEST_P(CInterface, RunsTheExpertsAloneWithAPool) {
  ASSERT_OK(make_experts());
  const Adapter adapter =
      tensors.to(device(), random_adapter(tensors, {.routed = host_weights.routed, .shared = host_weights.shared}, 16));
  const std::vector<moiety_lora> loras = loras_of(adapter);
  std::size_t bytes = 0;
  std::int32_t id = -1;
  ASSERT_OK(moiety_adapter_check_finite(loras.data(), loras.size(), nullptr));
  ASSERT_OK(moiety_adapter_bytes(layer.get(), loras.data(), loras.size(), &bytes));
  ASSERT_OK(moiety_adapter_copy(layer.get(), MOIETY_DEFAULT, loras.data(), 1, nullptr, &id));
  ASSERT_OK(moiety_adapter_copy(layer.get(), id, loras.data(), loras.size(), nullptr, nullptr));
  ASSERT_OK(moiety_adapter_attach(layer.get(), 1, loras.data(), loras.size(), nullptr));
  moiety_info info = fresh(moiety_info_init);
  ASSERT_OK(moiety_describe(layer.get(), &info, nullptr, nullptr));
  EXPECT_EQ(info.adapter_bytes, bytes);

  ExpertsRig rig(backend(), {.top_k = 2}, host_weights);
  rig.experts.adapters().load(adapter);
  rig.experts.adapters().attach(1, adapter);
  const Batch expected{.input = input,
                       .routing = routing,
                       .adapters = {.seg_indptr = ids({0, 2, 3, 6}),
                                    .req_to_lora = ids({1, -1, 0}),
                                    .enabled = ids({1, 1}),
                                    .ranks = ids({5, 16})},
                       .expert_map = ids({7, 6, 5, -1, 3, 2, 1, 0}),
                       .shared_weights = routing.weights.select(1, 0)};
  batch = to_c(expected);
  ASSERT_OK(forward());
  EXPECT_TRUE(same_bits(output, rig.run(expected)));

  ASSERT_OK(moiety_adapter_unload(layer.get(), 1, nullptr));
  const moiety_status status = forward();
  std::uint32_t faults = 0;
  ASSERT_OK(moiety_take_faults(layer.get(), nullptr, &faults));
  EXPECT_EQ(status, is_gpu(backend()) ? MOIETY_OK : MOIETY_INVALID_ARGUMENT);
  EXPECT_EQ(faults, is_gpu(backend()) ? std::uint32_t{MOIETY_FAULT_BAD_ADAPTER_ID} : 0);
}

TEST_P(CInterface, TakesSlabsWithinLimits) {
  const Batch slabs{.input = tensors.to(device(), tensors.random(DType::kF32, {24, 64})),
                    .output = tensors.dirty(DType::kF32, {24, 64}, device()),
                    .slab_counts = ids({3, 0, 1, 2, 0, 0, 3, 1}),
                    .expected_pairs = 10};
  ExpertsRig rig(backend(), {.top_k = 2}, {.routed = host_weights.routed});
  options.max_sms = 1;
  options.max_workspace_bytes = rig.experts.workspace_bytes(4);
  ASSERT_OK(make(moiety_experts_create, {.routed = weights.routed}));
  std::size_t bytes = 0;
  ASSERT_OK(moiety_slab_workspace_bytes(layer.get(), 24, &bytes));
  EXPECT_EQ(bytes, options.max_workspace_bytes);
  batch = to_c(slabs);
  ASSERT_OK(forward());
  EXPECT_TRUE(same_bits(output, rig.run(slabs)));

  ASSERT_OK(make(moiety_layer_create, {.router = weights.router, .routed = weights.routed}));
  EXPECT_TRUE(fails(moiety_slab_workspace_bytes(layer.get(), 24, &bytes), "for the experts alone"));
  EXPECT_TRUE(fails(moiety_forward(layer.get(), &batch, nullptr, 0, nullptr), "for the experts alone"));
}

TEST_P(CInterface, FollowsAnUpdateOfTheWeights) {
  ASSERT_OK(make_experts());
  host_weights.routed.down.weight = tensors.random(DType::kBF16, {8, 64, 32});
  const moiety_tensor to = to_c(weights.routed.down.weight);
  const moiety_tensor from = to_c(host_weights.routed.down.weight);
  ASSERT_OK(moiety_copy(&to, &from, nullptr));
  ASSERT_OK(moiety_weights_changed(layer.get(), nullptr));
  ASSERT_OK(forward());
  ASSERT_OK(moiety_synchronize(to.device, nullptr));
  EXPECT_TRUE(
      same_bits(output, ExpertsRig(backend(), {.top_k = 2}, host_weights).run({.input = input, .routing = routing})));
}

TEST_P(CInterface, CallsHooks) {
  moiety_status answer = MOIETY_OK;
  options.hook_user = &answer;
  options.after_gate_up = [](void* user, const moiety_hook_call*) { return *static_cast<moiety_status*>(user); };
  options.after_down = [](void*, const moiety_hook_call* call) -> moiety_status {
    fill(c_api::from_c(call->values, "values"), call->shared != 0 ? 7 : 0);
    return call->batch->expert_ids.shape[0] == kTokens ? MOIETY_OK : MOIETY_INTERNAL_ERROR;
  };
  ASSERT_OK(make_experts());
  ASSERT_OK(forward());
  EXPECT_EQ(values_of(output), std::vector<float>(kTokens * 64, 7));
  answer = 42;
  EXPECT_TRUE(fails(forward(), "the hook after_gate_up returned 42", MOIETY_CALLBACK_FAILED));
}

// Experts whose weights count as zero and whose activations are all one: its output is the adapter's on `down`.
struct OnlyAdapters {
  static moiety_status run(void* runner, const moiety_call* call) {
    const moiety_batch& batch = *call->batch;
    const std::int64_t shape[] = {kTokens, 1, 64};
    moiety_hook_call hook{sizeof(hook), &batch, to_c(static_cast<OnlyAdapters*>(runner)->ones), {}, call->stream, 0};
    moiety_tensor_init(&hook.values, call->workspace, MOIETY_F32, batch.input.device, 3, shape);
    const TensorView values = c_api::from_c(hook.values, "values");
    fill(values, 0);
    if (const moiety_status status = call->after_down(call->hook_user, &hook)) return status;
    const moiety_tensor result = to_c(values.select(1, 0));
    return moiety_copy(&batch.output, &result, call->stream);
  }

  TensorView ones;
  int releases = 0;
};

TEST_P(CInterface, GivesARegisteredBackendAdaptersAsHooks) {
  OnlyAdapters state{tensors.to(device(), tensors.filled(DType::kF32, {kTokens, 1, 32}, 1))};
  moiety_backend own = fresh(moiety_backend_init);
  own.name = options.backend = "only-adapters";
  own.user = &state;
  own.why_not = [](void*, const moiety_problem* problem) {
    return problem->config->top_k == 1 ? nullptr : "k must be 1";
  };
  own.workspace_bytes = [](void*, std::int64_t tokens) -> std::size_t { return tokens * 64 * sizeof(float); };
  own.release = [](void* runner) { ++static_cast<OnlyAdapters*>(runner)->releases; };
  EXPECT_TRUE(fails(moiety_register_backend(&own), "backend.run"));
  own.run = OnlyAdapters::run;
  ASSERT_OK(moiety_register_backend(&own));
  EXPECT_TRUE(fails(make_experts(), "k must be 1", MOIETY_UNSUPPORTED));

  moiety_status answer = MOIETY_OK;
  options.hook_user = &answer;
  options.after_down = [](void* user, const moiety_hook_call*) { return *static_cast<moiety_status*>(user); };
  config.top_k = 1;
  routing = {routing.ids.slice(1, 0, 1), routing.weights.slice(1, 0, 1)};
  ASSERT_OK(make_experts());
  const moiety_lora lora{MOIETY_TARGET_DOWN, 0.5F, to_c(tensors.filled(DType::kF32, {1, 2, 32}, 1)),
                         to_c(tensors.filled(DType::kF32, {1, 64, 2}, 3))};
  ASSERT_OK(moiety_adapter_copy(layer.get(), 0, &lora, 1, nullptr, nullptr));
  batch.adapter_ids = to_c(ids({0, -1, -1, 0, 0, -1}));
  ASSERT_OK(forward());
  EXPECT_EQ(values_of(output.select(1, 5)), (std::vector<float>{96, 0, 0, 96, 96, 0}));
  answer = 3;
  EXPECT_TRUE(fails(forward(), "the hook after_down returned 3", MOIETY_CALLBACK_FAILED));
  layer.reset();
  EXPECT_EQ(state.releases, 1);

  own.prepare = [](void*, const moiety_problem*, void**) -> moiety_status { return 9; };
  ASSERT_OK(moiety_register_backend(&own));
  EXPECT_TRUE(fails(make_experts(), "'only-adapters': prepare returned 9", MOIETY_CALLBACK_FAILED));
  EXPECT_EQ(state.releases, 1);
}

TEST_P(CInterface, LoadsASlice) {
  const char* model = "tests/cases/qwen2_moe/model";
  const Layer part = Layer::load(model, 1, {{{.backend = backend()}, {}, {1, 2}, Shard{2, 3}}});
  options.shard = {1, 2};
  options.shared_shard = {2, 3};
  moiety_layer* loaded = nullptr;
  ASSERT_OK(moiety_layer_load(model, 1, &options, &loaded));
  layer.reset(loaded);
  moiety_weights own = fresh(moiety_weights_init);
  ASSERT_OK(moiety_describe(loaded, nullptr, nullptr, &own));
  EXPECT_TRUE(same_bits(c_api::from_c(own.routed.up.weight, "up"), part.weights().routed.up.weight));
  EXPECT_TRUE(same_bits(c_api::from_c(own.shared.up.weight, "up"), part.weights().shared.up.weight));
  EXPECT_TRUE(fails(make_experts(), "shard: it is for a whole layer"));
}

TEST_P(CInterface, RunsALinear) {
  const std::vector<Projection> projections{weights.shared.gate, weights.shared.up};
  const moiety_expert_weights shared = to_c(weights).shared;
  const std::array c_projections{shared.gate, shared.up};
  const Lora lora{tensors.random(DType::kF32, {1, 4, 64}), tensors.random(DType::kF32, {1, 48, 4}), 0.5F};
  moiety_lora c_lora{1, lora.scale, to_c(lora.a), to_c(lora.b)};
  Linear linear(projections, {.backend = backend()});
  linear.adapters().load({{Lora(), lora}});
  const TensorView ids = tensors.to(device(), tensors.ids({kTokens}, {0, -1, 0, 0, -1, 0}));
  const TensorView expected = tensors.dirty(DType::kF32, {2, kTokens, 48}, device());
  const TensorView actual = tensors.dirty(DType::kF32, {2, kTokens, 48}, device());
  const LinearBatch call{input, {ids}, {expected.select(0, 0), expected.select(0, 1)}};
  const std::array outputs{to_c(actual.select(0, 0)), to_c(actual.select(0, 1))};
  batch.adapter_ids = to_c(ids);

  moiety_layer* made = nullptr;
  ASSERT_OK(moiety_linear_create(c_projections.data(), 2, &options, &made));
  layer.reset(made);
  ASSERT_OK(moiety_adapter_copy(made, MOIETY_DEFAULT, &c_lora, 1, nullptr, nullptr));
  std::size_t bytes = 0;
  ASSERT_OK(moiety_workspace_bytes(made, kTokens, &bytes));
  const Workspace scratch = tensors.workspace(bytes, device());
  linear.forward(call, scratch);
  ASSERT_OK(moiety_linear_forward(made, &batch, outputs.data(), 2, scratch.data, bytes, nullptr));
  EXPECT_TRUE(same_bits(actual, expected));

  const std::array<std::int64_t, 2> outs{48, 48};
  ASSERT_OK(moiety_linear_from_shape(64, outs.data(), 2, static_cast<std::int32_t>(linear.shape().dtype),
                                     to_c(device()), &options, &made));
  layer.reset(made);
  ASSERT_OK(moiety_adapter_copy(made, MOIETY_DEFAULT, &c_lora, 1, nullptr, nullptr));
  linear.add_update(call, scratch);
  EXPECT_FALSE(same_bits(actual, expected));
  ASSERT_OK(moiety_linear_add_update(made, &batch, outputs.data(), 2, nullptr, scratch.data, bytes, nullptr));
  EXPECT_TRUE(same_bits(actual, expected));

  c_lora.target = 2;
  EXPECT_TRUE(fails(moiety_adapter_copy(made, 0, &c_lora, 1, nullptr, nullptr), "this Linear has only 2"));
  EXPECT_TRUE(fails(moiety_linear_add_update(made, &batch, outputs.data(), 1, nullptr, scratch.data, bytes, nullptr),
                    "outputs[1]"));
  EXPECT_TRUE(fails(moiety_forward(made, &batch, nullptr, 0, nullptr), "it is a Linear"));
  EXPECT_TRUE(fails(moiety_reserve(made, 1), "it is a Linear"));
}

TEST(CInspect, GivesJson) {
  const char* json = nullptr;
  ASSERT_OK(moiety_inspect(kModel, nullptr, nullptr, &json));
  EXPECT_NE(std::string(json).find("\"qwen3_moe\""), std::string::npos);
}

}  // namespace
}  // namespace moiety::test
