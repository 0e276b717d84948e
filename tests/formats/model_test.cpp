// From config.json and a checkpoint to a layer's config and weights.
#include <cmath>
#include <set>

#include "formats/drafts.hpp"
#include "formats/io/safetensors.hpp"
#include "formats/model/model_spec.hpp"
#include "support/rig.hpp"

namespace moiety::test {
namespace {

using formats::ModelSpec;

// Of a config with every size, and `members` besides.
ModelSpec spec_of(const std::string& family, const std::string& members = "") {
  const Scratch folder;
  write_bytes(folder / "config.json", R"({"model_type": ")" + family + R"(", "num_hidden_layers": 6, "hidden_size": 8,
      "num_experts": 64, "intermediate_size": 3, "moe_intermediate_size": 5, "shared_expert_intermediate_size": 7,
      "moe_shared_expert_intermediate_size": 9, "hybrid_override_pattern": "ME*E-M")" +
                                          (members.empty() ? "" : ", ") + members + "}");
  return formats::read_model_spec(folder.path());
}

// In f32 nothing hides in the rounding: not the kind of GELU, nor a scale that is a little off.
TEST(CasesTest, EveryFamilyAgreesWithTransformersInF32) {
  std::set<std::string_view> seen;
  for (const std::string& name : case_names()) {
    const Case given(name);
    LoadOptions options;
    options.dtype = DType::kF32;
    EXPECT_LT(token_error(given.load("reference", options).run(given.batch()), given.output), 1e-5) << name;
    seen.insert(formats::read_model_spec(given.folder / "model").family->name);
  }
  for (const formats::Family& family : formats::families()) EXPECT_TRUE(seen.contains(family.name)) << family.name;
}

TEST(ConfigTest, AbsentKeysTakeEachFamilysDefaults) {
  struct Defaults {
    std::string family;
    int top_k;
    bool renormalize;
    float scaling;
    int groups;
    int top_groups;
    int shared_width;
    std::string moe_layers;
  };
  const Defaults expected[] = {
      {"qwen2_moe", 4, false, 1, 1, 1, 7, "0-5"},        {"qwen3_moe", 8, false, 1, 1, 1, 0, "0-5"},
      {"qwen3_next", 10, true, 1, 1, 1, 7, "0-5"},       {"qwen3_5_moe", 8, true, 1, 1, 1, 7, "0-5"},
      {"qwen3_vl_moe", 4, true, 1, 1, 1, 0, "0-5"},      {"mixtral", 2, true, 1, 1, 1, 0, "0-5"},
      {"granitemoe", 2, false, 1, 1, 1, 0, "0-5"},       {"olmoe", 8, false, 1, 1, 1, 0, "0-5"},
      {"gpt_oss", 4, false, 1, 1, 1, 0, "0-5"},          {"deepseek_v3", 8, true, 2.5, 8, 4, 5, "3-5"},
      {"kimi_k2", 8, true, 2.5, 8, 4, 5, "3-5"},         {"glm4_moe", 8, true, 1, 1, 1, 5, "1-5"},
      {"nemotron_h", 2, true, 1, 1, 1, 9, "1, 3"},       {"llama4_text", 1, false, 1, 1, 1, 3, "0-5"},
      {"phimoe", 2, false, 1, 1, 1, 0, "0-5"},           {"deepseek_v32", 8, true, 2.5, 8, 4, 5, "3-5"},
      {"glm_moe_dsa", 8, true, 2.5, 1, 1, 5, "3-5"},     {"deepseek_v4", 6, true, 1.5, 1, 1, 5, "0-5"},
      {"ernie4_5_moe", 6, true, 1, 1, 1, 10, "1-5"},     {"glm4_moe_lite", 4, true, 1.8F, 1, 1, 5, "1-5"},
      {"granitemoehybrid", 2, false, 1, 1, 1, 0, "0-5"}, {"hunyuan_v1_moe", 1, true, 1, 1, 1, 3, "0-5"},
      {"hy_v3", 8, true, 2.826F, 1, 1, 5, "1-5"},        {"kimi_linear", 8, true, 2.446F, 1, 1, 5, "1-5"},
      {"lfm2_moe", 4, true, 1, 1, 1, 0, "2-5"},          {"minimax_m2", 8, true, 1, 1, 1, 0, "0-5"},
      {"mistral4", 4, true, 1, 1, 1, 5, "0-5"},          {"qwen4_moe_text", 10, true, 1, 1, 1, 7, "0-5"},
  };
  for (const Defaults& row : expected) {
    SCOPED_TRACE(row.family);
    const ModelSpec model = spec_of(row.family);
    EXPECT_EQ(model.config.experts.top_k, row.top_k);
    EXPECT_EQ(model.config.router.renormalize, row.renormalize);
    EXPECT_EQ(model.config.experts.routed_scaling_factor, row.scaling);
    EXPECT_EQ(model.config.router.groups, row.groups);
    EXPECT_EQ(model.config.router.top_groups, row.top_groups);
    EXPECT_EQ(model.shared_width, row.shared_width);
    EXPECT_EQ(formats::ranges_text(model.moe_layers), row.moe_layers);
  }
  EXPECT_EQ(spec_of("deepseek_v2", R"("num_experts_per_tok": 6)").shared_width, 10);
  EXPECT_TRUE(refused({"'num_experts_per_tok' is missing"}, [] { spec_of("deepseek_v2"); }));
}

// transformers saves some of these under the usual names, so the cases do not have them.
TEST(ConfigTest, PublishedKeysHaveTheirFamilysNames) {
  const ModelSpec kimi = spec_of("kimi_linear", R"("moe_renormalize": false, "num_expert_group": 4, "topk_group": 2,
      "num_experts_per_token": 3, "num_shared_experts": 2)");
  EXPECT_EQ(std::tuple(kimi.config.router.renormalize, kimi.config.router.groups, kimi.config.experts.top_k),
            std::tuple(false, 4, 3));
  EXPECT_EQ(kimi.shared_width, 10);
  EXPECT_EQ(spec_of("hunyuan_v1_moe", R"("moe_topk": [8, 8, 8, 8, 8, 8])").config.experts.top_k, 8);
  EXPECT_FALSE(spec_of("lfm2_moe", R"("use_expert_bias": false)").selection_bias);
}

TEST(ConfigTest, KeysThatAFamilyIgnoresAreIgnored) {
  EXPECT_TRUE(spec_of("mixtral", R"("norm_topk_prob": false)").config.router.renormalize);
  EXPECT_TRUE(spec_of("qwen3_5_moe", R"("norm_topk_prob": false)").config.router.renormalize);
  EXPECT_EQ(spec_of("qwen3_moe", R"("routed_scaling_factor": 2)").config.experts.routed_scaling_factor, 1);
  const Activation clamped = spec_of("gpt_oss", R"("hidden_act": "gelu")").config.experts.activation;
  EXPECT_EQ(clamped.kind, ActivationKind::kSilu);
  EXPECT_EQ(std::tuple(clamped.alpha, clamped.limit, clamped.up_offset), std::tuple(1.702F, 7.0F, 1.0F));
}

TEST(ConfigTest, NullAndInfinityMeanWhatTheyDoInPython) {
  EXPECT_FALSE(spec_of("deepseek_v3", R"("norm_topk_prob": null)").config.router.renormalize);
  EXPECT_EQ(spec_of("deepseek_v3", R"("n_shared_experts": null)").shared_width, 0);
  EXPECT_EQ(spec_of("nemotron_h", R"("moe_latent_size": null)").latent, 0);
  EXPECT_EQ(spec_of("gpt_oss", R"("swiglu_limit": Infinity)").config.experts.activation.limit, INFINITY);
}

TEST(ConfigTest, EachRuleFindsTheSparseLayers) {
  const std::array<std::string, 3> rules[] = {
      {"qwen3_moe", R"("decoder_sparse_step": 2, "mlp_only_layers": [3, 99])", "1, 5"},
      {"glm4_moe", R"("first_k_dense_replace": 4, "num_nextn_predict_layers": 1)", "4-5"},
      {"glm_moe_dsa", R"("mlp_layer_types": ["dense", "sparse", "dense", "dense", "dense", "sparse"])", "1, 5"},
      {"ernie4_5_moe", R"("moe_layer_interval": 2, "moe_layer_end_index": 4)", "1, 3"},
      {"gemma4_text", R"("top_k_experts": 2, "enable_moe_block": false)", ""},
      {"llama4", R"("interleave_moe_layer_step": 3)", "2, 5"},
      {"llama4", R"("interleave_moe_layer_step": 3, "moe_layers": [4, 0])", "0, 4"},
      {"nemotron_h", R"("layers_block_type": ["moe", "mamba", "moe"])", "0, 2"},
  };
  for (const auto& [family, members, layers] : rules) {
    EXPECT_EQ(formats::ranges_text(spec_of(family, members).moe_layers), layers) << members;
  }
}

TEST(ConfigTest, BadValuesAreNamed) {
  const std::array<std::string, 3> bad[] = {
      {"olmoe", R"("hidden_size": 16.5)", "'hidden_size' is 16.5"},
      {"olmoe", R"("hidden_size": "16")", "'hidden_size' is \"16\""},
      {"olmoe", R"("hidden_size": null)", "'hidden_size' is missing"},
      {"olmoe", R"("intermediate_size": Infinity)", "'intermediate_size' is inf"},
      {"olmoe", R"("num_hidden_layers": 1e15)", "from 1 to 4096"},
      {"olmoe", R"("num_experts": 1025)", "from 1 to 1024"},
      {"olmoe", R"("num_local_experts": 8)", "expected 64"},
      {"olmoe", R"("num_experts_per_tok": 33)", "from 1 to 32"},
      {"olmoe", R"("norm_topk_prob": "false")", "true or false"},
      {"qwen3_moe", R"("decoder_sparse_step": 0)", "decoder_sparse_step"},
      {"qwen3_moe", R"("mlp_only_layers": ["1"])", "a list of whole numbers"},
      {"deepseek_v3", R"("routed_scaling_factor": NaN)", "a finite number"},
      {"deepseek_v3", R"("n_group": 7)", "a divisor of the 64 experts"},
      {"deepseek_v3", R"("n_group": 32, "topk_group": 1, "num_experts_per_tok": 3)", "from 1 to 2"},
      {"hunyuan_v1_moe", R"("moe_topk": [8, 4])", "for every layer"},
      {"phimoe", R"("num_experts_per_tok": 3)", "from 2 to 2"},
  };
  for (const auto& row : bad) EXPECT_TRUE(refused({"config.json", row[2]}, [&] { spec_of(row[0], row[1]); }));
}

TEST(ConfigTest, WhatIsNotImplementedIsNamed) {
  const auto unsupported = [](const std::vector<std::string>& parts, const char* family, const char* members) {
    return refused(
        parts, [&] { spec_of(family, members); }, ErrorCode::kUnsupported);
  };
  EXPECT_TRUE(unsupported({"config.json", "'dbrx'", "qwen3_moe", "mixtral", "kimi_k2"}, "dbrx", ""));
  EXPECT_TRUE(unsupported({"unknown model family"}, "_text", ""));
  EXPECT_TRUE(unsupported({"hidden_act 'mish'", "silu"}, "olmoe", R"("hidden_act": "mish")"));
  EXPECT_TRUE(unsupported({"scoring_func 'sigmoid'"}, "deepseek_v2", R"("scoring_func": "sigmoid")"));
  EXPECT_TRUE(unsupported({"scoring_func 'sigmoid'"}, "deepseek_v4", R"("scoring_func": "sigmoid")"));
  EXPECT_TRUE(unsupported({"moe_norm_min"}, "ernie4_5_moe", R"("moe_norm_min": 0.5)"));
  EXPECT_TRUE(unsupported({"topk_method 'greedy'"}, "deepseek_v3", R"("topk_method": "greedy")"));
  EXPECT_TRUE(unsupported({"norm_topk_prob", "auto_map"}, "deepseek_v2", R"("auto_map": {}, "norm_topk_prob": true)"));
  EXPECT_NO_THROW(spec_of("deepseek_v2", R"("auto_map": {}, "norm_topk_prob": false, "num_experts_per_tok": 6)"));
  EXPECT_TRUE(unsupported({"'ema.safetensors'"}, "olmoe", R"("transformers_weights": "ema.safetensors")"));
  EXPECT_NO_THROW(spec_of("olmoe", R"("transformers_weights": "model.safetensors.index.json")"));
}

TEST(ModelTest, AnUntidyConfigLoads) {
  const Scratch folder(model_of("qwen3_moe"));
  write_bytes(
      folder / "config.json",
      "\xEF\xBB\xBF{\r\n\"model_type\": \"qwen3_moe\", \"hidden_size\": 64.0, \"moe_intermediate_size\": 24,\r\n"
      "\"n_routed_experts\": 8.0, \"num_experts\": null, \"num_hidden_layers\": 2, \"mlp_only_layers\": null,\r\n"
      "\"num_experts_per_tok\": 3, \"text_config\": null, \"quantization_config\": null, \"new\": [NaN],\r\n"
      "\"time_step_limit\": [0.0, Infinity]}\r\n");
  const LoadedLayer layer = load_model(folder.path());
  EXPECT_TRUE(same_weights(layer, load_model(model_of("qwen3_moe"))));
  EXPECT_EQ(layer.config.experts.top_k, 3);
}

TEST(ModelTest, ALayerWithoutABlockIsRefusedWithTheLayersThatHaveOne) {
  const auto load = [](int index) { return [=] { load_model(model_of("deepseek_v3"), index); }; };
  EXPECT_TRUE(refused({"layer 0 has no MoE block", "MoE layers are 1"}, load(0), ErrorCode::kInvalidArgument));
  EXPECT_TRUE(refused({"layer 2 is not one of the model's 2 layers"}, load(2), ErrorCode::kInvalidArgument));
  EXPECT_TRUE(refused({"layer -1"}, load(-1), ErrorCode::kInvalidArgument));
}

TEST(ModelTest, ExpertsAreInNumericOrderWithGateAndUpSideBySide) {
  Draft file(model_of("deepseek_v3"));
  const LoadedLayer layer = load_model(model_of("deepseek_v3"));
  const ExpertWeights& routed = layer.weights.routed;
  for (int expert = 0; expert < 16; ++expert) {
    const std::string name = kBlock + "experts." + std::to_string(expert);
    EXPECT_TRUE(same_bits(routed.gate.weight.select(0, expert), file.tensors.at(name + ".gate_proj.weight")));
    EXPECT_TRUE(same_bits(routed.up.weight.select(0, expert), file.tensors.at(name + ".up_proj.weight")));
  }
  EXPECT_EQ(routed.up.weight.data, static_cast<char*>(routed.gate.weight.data) + 2 * routed.width() * routed.hidden());
}

TEST(ModelTest, TakesNoMoreMemoryThanTheBlocksTensors) {
  std::size_t stored = 0;
  std::size_t held = 0;
  const Draft file(model_of("gpt_oss"));
  for (const auto& [name, tensor] : file.tensors) stored += name.starts_with(kBlock) ? 2 * tensor.elements() : 0;
  for (const Tensor& tensor : load_model(model_of("gpt_oss")).storage) held += tensor.bytes();
  EXPECT_EQ(held, stored);
}

TEST(ModelTest, TheRouterKeepsItsDtypeWhenTheExpertsAreConverted) {
  Draft draft(model_of("deepseek_v3"));
  draft.put(kBlock + "gate.e_score_correction_bias", {16}, DType::kF32);
  const LoadedLayer layer = formats::load_layer({.folder = draft.save(), .index = 1, .dtype = DType::kF16});
  EXPECT_EQ(layer.weights.routed.up.weight.dtype, DType::kF16);
  EXPECT_EQ(layer.weights.shared.dtype(), DType::kF16);
  EXPECT_EQ(layer.weights.router.weight.dtype, DType::kBF16);
  EXPECT_TRUE(
      same_bits(layer.weights.router.selection_bias, draft.tensors.at(kBlock + "gate.e_score_correction_bias")));
}

TEST(ModelTest, LocalExpertsAreHeldInTheOrderGiven) {
  const auto load = [](std::vector<int> experts) {
    return formats::load_layer({.folder = model_of("gpt_oss"), .index = 1, .local_experts = experts});
  };
  const LoadedLayer whole = load({});
  const LoadedLayer part = load({4, 1});
  EXPECT_EQ(part.weights.routed.experts(), 2);
  EXPECT_TRUE(same_bits(part.weights.routed.up.weight.select(0, 0), whole.weights.routed.up.weight.select(0, 4)));
  EXPECT_TRUE(same_bits(part.weights.routed.down.bias.select(0, 1), whole.weights.routed.down.bias.select(0, 1)));
  EXPECT_TRUE(same_bits(part.weights.router.weight, whole.weights.router.weight));
  EXPECT_TRUE(refused(
      {"local_experts: 6"}, [&] { load({6}); }, ErrorCode::kInvalidArgument));
  EXPECT_TRUE(refused(
      {"1 is given twice"},
      [&] {
        load({1, 1});
      },
      ErrorCode::kInvalidArgument));
}

TEST(ModelTest, ASharedExpertOfNoWidthIsNone) {
  Draft draft(model_of("qwen2_moe"));
  draft.set(R"("shared_expert_intermediate_size": 0)");
  EXPECT_TRUE(refused(
      {"shared_expert.down_proj"}, [&] { load_model(draft.save()); }, ErrorCode::kUnsupported));
  const std::string shared = kBlock + "shared_expert.";
  draft.put(shared + "gate_proj.weight", {0, 48}).put(shared + "up_proj.weight", {0, 48});
  const LoadedLayer layer = load_model(draft.put(shared + "down_proj.weight", {48, 0}).save());
  EXPECT_FALSE(layer.weights.shared.defined() || layer.weights.router.shared_gate.defined());
}

TEST(ModelTest, OtherTowersWithTheSameLayerNumberAreNotTheBlock) {
  Draft draft(model_of("qwen3_moe"));
  for (const std::string prefix :
       {"mtp.layers.1.", "vision_model.model.layers.1.", "model.visual.blocks.1.", "model.layers.11."}) {
    draft.put(prefix + "mlp.gate.weight", {8, 64}).put(prefix + "mlp.fc1.weight", {2}, DType::kU8);
  }
  EXPECT_TRUE(same_weights(load_model(draft.save()), load_model(model_of("qwen3_moe"))));
}

TEST(ModelTest, ATensorInTheBlockThatWouldNotBeAppliedIsRefusedByName) {
  for (const std::string name :
       {"gate.bias", "gate.e_score_correction_bias", "experts.3.up_proj.bias", "experts.8.up_proj.weight",
        "experts.0.up_proj.weight_scale", "experts.0.norm.weight", "shared_expert.up_proj.weight",
        "shared_expert_gate.weight", "fc1_latent_proj.weight"}) {
    Draft draft(model_of("qwen3_moe"));
    draft.put(kBlock + name, {8});
    EXPECT_TRUE(refused(
        {"model.safetensors", kBlock + name}, [&] { load_model(draft.save()); }, ErrorCode::kUnsupported));
  }
}

TEST(ModelTest, TensorsMustMatchTheConfig) {
  const auto load = [](Draft& draft) { return [&] { load_model(draft.save()); }; };
  const fs::path qwen = model_of("qwen3_moe");
  EXPECT_TRUE(refused({"lacks the weight of up of expert 7"}, load(Draft(qwen).drop("experts.7.up_proj"))));
  EXPECT_TRUE(refused({"no tensors for the MoE block of layer 1"}, load(Draft(qwen).drop(kBlock))));
  EXPECT_TRUE(
      refused({"gate_proj.weight", "[24, 64]", "[32, 64]"}, load(Draft(qwen).set(R"("moe_intermediate_size": 32)"))));
  EXPECT_TRUE(refused({"the same weights"}, load(Draft(qwen).put(kBlock + "experts.down_proj", {8, 64, 24}))));
  EXPECT_TRUE(refused({"the same weights"}, load(Draft(qwen).put(kBlock + "experts.0.w1.weight", {24, 64}))));
  EXPECT_TRUE(refused({"e_score_correction_bias"}, load(Draft(model_of("deepseek_v3")).drop("correction_bias"))));
  EXPECT_TRUE(refused({"bias of down"}, load(Draft(model_of("gpt_oss")).drop("down_proj_bias"))));
  EXPECT_TRUE(refused({"shared_expert_gate"}, load(Draft(model_of("qwen2_moe")).drop("shared_expert_gate"))));
}

TEST(ModelTest, BrokenQuantisedWeightsAreRefusedWithTheirMethod) {
  Draft draft(model_of("qwen3_moe"));
  const auto load = [&] { load_model(draft.save()); };
  draft.set(R"("quantization_config": {"quant_method": "gptq", "bits": 4})");
  EXPECT_NO_THROW(load()) << "this block is not quantised";
  draft.put(kBlock + "experts.0.up_proj.weight", {24, 32}, DType::kU8);
  EXPECT_TRUE(refused({"quantised", "'gptq'", "up_proj.weight"}, load, ErrorCode::kUnsupported));
  draft.rename("experts.0.up_proj.weight", "experts.0.up_proj.qweight");
  EXPECT_TRUE(refused({"quantised", "'gptq'", "'U8' in place of I32", "qweight"}, load, ErrorCode::kUnsupported));
}

TEST(CheckpointTest, AnAdapterBesideItIsNotPassedOver) {
  const Scratch folder(model_of("qwen3_moe"));
  fs::copy(adapter_of("qwen3_moe", "fused_r4"), folder.path());
  EXPECT_TRUE(refused(
      {"adapter_config.json", "beside the checkpoint"}, [&] { load_model(folder.path()); }, ErrorCode::kUnsupported));
  EXPECT_TRUE(same_updates(load_factors(folder.path()), load_factors(adapter_of("qwen3_moe", "fused_r4"))));
}

TEST(CheckpointTest, PerLayerConfigMayNotChangeAnMoeBlock) {
  Draft draft(model_of("deepseek_v3"));  // layer 0 is dense
  const auto load_with = [&](const std::string& overrides) {
    return [&, overrides] { load_model(draft.set(R"("per_layer_config": )" + overrides).save()); };
  };
  for (const std::string member :
       {R"("num_experts_per_tok": 2)", R"("norm_topk_prob": false)", R"("hidden_act": "gelu")", R"("skip": ["mlp"])"}) {
    EXPECT_TRUE(refused({"per_layer_config", "layer 1", member.substr(1, member.find('"', 1) - 1)},
                        load_with(R"({"01": {)" + member + "}}"), ErrorCode::kUnsupported));
  }
  EXPECT_NO_THROW(load_with(R"({"0": {"hidden_act": "gelu"},
                                "1": {"num_key_value_heads": 1, "num_experts_per_tok": 4.0, "skip": []}})")());
}

TEST(CheckpointTest, AWeightThatOverflowsItsDtypeIsRefused) {
  for (const auto& [model, name] : {std::pair("qwen2_moe", "experts.2.up_proj.weight"),
                                    {"qwen2_moe", "shared_expert.down_proj.weight"},
                                    {"gpt_oss", "experts.down_proj"}}) {
    Draft draft(model_of(model));
    const TensorView weight = draft.tensors.at(kBlock + name).slice(0, 0, 1).slice(1, 0, 1);
    const auto load_as = [&](DType dtype) {
      formats::load_layer({.folder = draft.save(), .index = 1, .dtype = dtype});
    };
    fill(weight, 6e4);
    EXPECT_NO_THROW(load_as(DType::kF16));
    fill(weight, -1e5);
    EXPECT_NO_THROW(load_as(DType::kBF16));
    EXPECT_TRUE(refused({"model.safetensors", name, "not finite as f16"}, [&] { load_as(DType::kF16); }));
  }
}

}  // namespace
}  // namespace moiety::test
