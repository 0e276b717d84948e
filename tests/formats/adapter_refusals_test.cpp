// An adapter is applied wholly, or refused with the file and the cause.
#include <cmath>

#include "formats/drafts.hpp"

namespace moiety::test {
namespace {

const std::string kUp = kAdapterBlock + "experts.3.up_proj";

// For the qwen3_moe case: E = 8, H = 64, I = 24.
Draft per_expert() { return Draft(adapter_of("qwen3_moe", "per_expert_r5")); }
Draft fused() { return Draft(adapter_of("qwen3_moe", "fused_r4")); }

Draft& put_pair(Draft&& draft, const std::string& path, const Shape& a, const Shape& b) {
  return draft.put(path + ".lora_A.weight", a).put(path + ".lora_B.weight", b);
}

testing::AssertionResult is_unsupported(Draft& draft, const std::vector<std::string>& parts) {
  return refused(
      parts, [&] { load_factors(draft.save()); }, ErrorCode::kUnsupported);
}

TEST(RefusalTest, EveryTensorInTheBlockThatIsNotAppliedIsNamed) {
  const std::pair<std::string, std::string> tensors[] = {
      {"experts.3.up_proj.lora_magnitude_vector", "DoRA"},
      {"experts.3.up_proj.lora_B.bias", "LoRA bias"},
      {"gate.weight", "modules_to_save"},
      {"gate.e_score_correction_bias", "modules_to_save"},
      {"experts.3.up_proj.base_layer.bias", "modules_to_save"},
      {"experts.3.side_proj.lora_A.weight", "no known layout"},
      {"lora_experts.0.le_up.weight", "kt_use_lora_experts"},
      {"experts.base_layer.base_layer.lora_A.weight", "no known layout"},
      {"experts.3.up_proj.lora_A.other.weight", "no known layout"},
      {"experts.-1.up_proj.lora_A.weight", "no known layout"},
  };
  for (const auto& [name, cause] : tensors) {
    EXPECT_TRUE(is_unsupported(per_expert().put(kAdapterBlock + name, {5, 64}), {kTensors, name, cause}));
  }
}

TEST(RefusalTest, ExpertsUnderAnUnknownPrefixOrBlockAreNotDropped) {
  EXPECT_TRUE(is_unsupported(fused().rename("model.layers", "thinker.layers"), {kTensors, "thinker.layers"}));
  EXPECT_TRUE(is_bad(fused().rename(".mlp.", ".ffn."), {kTensors, ".ffn.experts"}));
  EXPECT_TRUE(is_bad(fused().rename(".mlp.experts.", ".experts."), {kTensors, "layers.0.experts"}));
}

TEST(RefusalTest, VariantsOfLoraAreNamed) {
  for (const std::string member :
       {R"("use_dora": true)", R"("lora_bias": true)", R"("alora_invocation_tokens": [1])", R"("use_qalora": true)",
        R"("layer_replication": [[0, 2]])", R"("use_bdlora": {"nblocks": 2})", R"("arrow_config": {"top_k": 3})",
        R"("kasa_config": {})"}) {
    EXPECT_TRUE(is_unsupported(per_expert().set(member), {kConfig, member.substr(1, member.find('"', 1) - 1)}));
  }
  for (const std::string init : {"pissa", "pissa_niter_4", "OLoRA", "corda", "loftq", "lora_ga", "astra", "next"}) {
    EXPECT_TRUE(is_unsupported(fused().set(R"("init_lora_weights": ")" + init + '"'), {kConfig, init, "base weights"}));
  }
  EXPECT_TRUE(is_unsupported(fused().set(R"("peft_type": "IA3")"), {kConfig, "'IA3'"}));
  EXPECT_TRUE(is_unsupported(fused().set(R"("target_parameters": ["down_proj", "down_proj_bias"])"), {"biases"}));
}

TEST(RefusalTest, APickleIsNeverRead) {
  const Scratch folder(adapter_of("qwen3_moe", "fused_r4"));
  fs::rename(folder / kTensors, folder / "adapter_model.bin");
  EXPECT_TRUE(refused(
      {"adapter_model.bin", "pickled"}, [&] { load_factors(folder.path()); }, ErrorCode::kUnsupported));
}

TEST(RefusalTest, NoCasesAdapterFitsAModelOfOtherSizes) {
  int tried = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(kCases)) {
    if (entry.path().filename() != kConfig) continue;
    const fs::path folder = entry.path().parent_path();
    const std::string model = holds(folder.string(), {"olmoe"}) ? "qwen3_moe" : "olmoe";
    EXPECT_TRUE(refused({kTensors, "for another model"}, [&] { load_factors(folder, model); })) << folder;
    ++tried;
  }
  EXPECT_GT(tried, 50);
}

TEST(RefusalTest, EachSignOfAnotherModelIsFound) {
  const auto other = [](Draft& draft, const std::string& why) {
    return is_bad(draft, {kTensors, "for another model", why});
  };
  EXPECT_TRUE(other(per_expert().rename("experts.3.", "experts.8."), "has no gate of expert 8"));
  EXPECT_TRUE(other(per_expert().put(kUp + ".lora_A.weight", {5, 48}), "up of expert 3 is [24, 64]"));
  EXPECT_TRUE(other(per_expert().put(kUp + ".lora_B.weight", {32, 5}), "lora_B.weight' of shape [32, 5]"));
  EXPECT_TRUE(other(per_expert().rename("layers.0.", "layers.2."), "has 2 layers"));
  EXPECT_TRUE(other(fused().set(R"("r": 8)"), "8 experts of rank 8"));
  EXPECT_TRUE(other(put_pair(fused(), kAdapterBlock + "up_proj", {4, 64}, {56, 4}), "not a dense one"));
  EXPECT_TRUE(other(put_pair(fused(), kAdapterBlock + "shared_expert.up_proj", {4, 64}, {56, 4}), "no shared_up"));
  EXPECT_TRUE(other(put_pair(fused(), kAdapterBlock + "gate", {4, 64}, {16, 4}), "router is [8, 64]"));
  EXPECT_TRUE(other(put_pair(per_expert(), kAdapterBlock + "experts.w2", {4, 5, 24}, {1, 64, 5}), "8 experts"));
}

TEST(RefusalTest, AnAdapterWithNothingForThisLayerMustStillFit) {
  const std::string layer_0 = "base_model.model.model.layers.0.";
  EXPECT_TRUE(
      is_bad(fused().drop("experts").put(layer_0 + "self_attn.q_proj.lora_A.weight", {4, 48}), {"hidden size is 64"}));
  EXPECT_TRUE(
      is_bad(fused().drop("layers.1.").put(layer_0 + "mlp.experts.lora_B.weight", {48, 32}), {"another model"}));
  EXPECT_TRUE(
      is_bad(fused().drop("layers").put("transformer.h.0.attn.c_attn.lora_A.weight", {4, 64}), {"another model"}));
  EXPECT_TRUE(is_bad(fused().drop("layers"), {kTensors, "no tensors"}));
  EXPECT_TRUE(refused({"layer 0 has no MoE block"},
                      [] { load_factors(adapter_of("qwen3_moe_h_eq_i", "both_r4"), "qwen3_moe_layouts"); }));
}

TEST(RefusalTest, FactorsMustPairUpAndAgreeWithTheConfig) {
  EXPECT_TRUE(is_bad(per_expert().drop(kUp + ".lora_B"), {kTensors, kUp, "no lora_B"}));
  EXPECT_TRUE(is_bad(fused().drop("base_layer.lora_A"), {kTensors, "base_layer.lora_B", "no lora_A"}));
  EXPECT_TRUE(is_bad(per_expert().put(kUp + ".lora_B.weight", {24, 4}), {kUp, "rank 5", "rank 4"}));
  EXPECT_TRUE(is_bad(per_expert().set(R"("r": 4)"), {kConfig, "the rank 4", "[5, 64]"}));
  EXPECT_TRUE(is_bad(per_expert().put(kUp + ".lora_A.weight", {1, 5, 64}), {kUp, "expected a matrix"}));
  EXPECT_TRUE(is_bad(per_expert().put(kUp + ".lora_A.weight", {0, 64}), {kUp, "[0, 64]"}));
  EXPECT_TRUE(is_unsupported(per_expert().put(kUp + ".lora_A.weight", {5, 64}, DType::kI32), {kUp, "I32"}));
  EXPECT_TRUE(is_bad(put_pair(per_expert(), kAdapterBlock + "experts.3.w3", {5, 64}, {24, 5}), {"the same matrix"}));
  EXPECT_TRUE(is_bad(put_pair(fused(), kUp, {4, 64}, {24, 4}), {"another tensor adapts too"}));
  EXPECT_TRUE(is_unsupported(
      put_pair(fused(), kAdapterBlock + "gate", {1025, 64}, {8, 1025}).set(R"("rank_pattern": {"gate": 1025})"),
      {"limit is 1024"}));
}

TEST(RefusalTest, BadConfigValuesAreNamed) {
  const std::pair<std::string, std::string> members[] = {
      {R"("r": 0)", "'r' is 0"},
      {R"("r": 4.5)", "'r' is 4.5"},
      {R"("lora_alpha": "8")", "'lora_alpha'"},
      {R"("lora_alpha": 1e300)", "a finite number"},
      {R"("use_rslora": "no")", "'use_rslora'"},
      {R"("rank_pattern": ["down_proj"])", "'rank_pattern'"},
      {R"("rank_pattern": {"down_proj": -1})", "'down_proj' in rank_pattern"},
      {R"("alpha_pattern": {"down_proj": {"__float__": "NaN"}})", "'down_proj' in alpha_pattern"},
      {R"("alpha_pattern": {"(.*)*\\d\\d": 2})", "too costly"},
      {R"("lora_B_layout": "diagonal")", "'lora_B_layout'"},
      {R"("unsloth_fused_expert_lora": {"lora_A_layout": "rank_major"})", "'lora_A_layout'"},
  };
  for (const auto& [member, cause] : members) EXPECT_TRUE(is_bad(fused().set(member), {kConfig, cause}));
}

TEST(RefusalTest, ValuesMustBeFiniteInTheLayersDtype) {
  Draft draft = per_expert();
  const TensorView last = draft.tensors.at(kUp + ".lora_B.weight").select(0, 23).select(0, 4);
  for (const float value : {NAN, INFINITY, -INFINITY}) {
    fill(last, value);
    EXPECT_TRUE(is_bad(draft, {kTensors, kUp + ".lora_B", "not finite"}));
  }
  const LoadedLayer half = formats::load_layer({.folder = model_of("qwen3_moe"), .index = 1, .dtype = DType::kF16});
  const auto load_as_half = [&] { formats::load_adapter(draft.save(), *half.spec, {}); };
  fill(last, 1e5);
  EXPECT_NO_THROW(load_factors(draft.save()));
  EXPECT_TRUE(refused({kTensors, kUp + ".lora_B", "not finite as f16"}, load_as_half));
  fill(last, 1e4);
  draft.set(R"("alpha_pattern": {"3.up_proj": 100})");
  EXPECT_TRUE(refused({kConfig, "with its scale", "not finite as f16"}, load_as_half));
}

}  // namespace
}  // namespace moiety::test
