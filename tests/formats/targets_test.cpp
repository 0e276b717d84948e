// An adapter's config and its tensors must agree.
#include "formats/drafts.hpp"

namespace moiety::test {
namespace {

// For the qwen3_moe case: two layers of eight experts.
const fs::path kPerExpert = adapter_of("qwen3_moe", "per_expert_r5");
const fs::path kFused = adapter_of("qwen3_moe", "fused_r4");

std::string notes_on(Draft& draft) { return notes_of(load_factors(draft.save())); }

TEST(TargetsTest, ATensorThatTheConfigLeavesOutIsRefused) {
  for (const std::string members :
       {R"("target_modules": ["gate_proj", "down_proj"])", R"("target_modules": ["p_proj", "gate_proj", "down_proj"])",
        R"("target_modules": ".*layers\\.0\\..*")", R"("target_modules": "experts.*")", R"("layers_to_transform": [0])",
        R"("layers_to_transform": 0)", R"("exclude_modules": ["3.up_proj"])", R"("exclude_modules": ".*down_proj")",
        R"("target_modules": "all-linear", "exclude_modules": ["up_proj"])",
        R"("target_modules": null, "target_parameters": ["gate.weight"])"}) {
    EXPECT_TRUE(is_bad(Draft(kPerExpert).set(members), {"adapter_config.json", "leave out", "layers.1."})) << members;
  }
  EXPECT_TRUE(is_bad(Draft(kFused).set(R"("target_parameters": ["down_proj"])"), {"leave out", "base_layer"}));
  EXPECT_TRUE(is_bad(Draft(kFused).set(R"("target_parameters": null)"), {"leave out", "experts"}));
}

TEST(TargetsTest, OtherNamesForTheSameMatricesLoadWithoutANote) {
  for (
      const std::string members :
      {R"("target_modules": "all-linear")", R"("target_modules": ["all-linear"])", R"("target_modules": ["experts"])",
       R"("target_modules": ["w1", "w2", "w3"])", R"("target_modules": ["qkv_proj", "gate_up_proj", "down_proj"])",
       R"("target_modules": ["linear_fc1", "linear_fc2"])", R"("target_modules": null)",
       R"("target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])",
       R"("target_modules": "model\\.language_model\\..*_proj")", R"("layers_to_transform": [0, 1])",
       R"("layers_to_transform": [])", R"("exclude_modules": "^(?!model.layers).*")",
       R"x("target_modules": "(?:.*?(?:language|text).*?(?:attn|mlp|ffn).*?(?:q_proj|up_proj).*?)|(?:.*?mlp.*?_proj)")x"}) {
    const LoadedFactors loaded = load_factors(Draft(kPerExpert).set(members).save());
    EXPECT_TRUE(same_updates(loaded, load_factors(kPerExpert))) << members;
    EXPECT_EQ(notes_of(loaded), "") << members;
  }
  // PEFT turns these modules into the fused parameters, and layers_to_transform does not narrow those.
  for (const std::string members :
       {R"("target_parameters": null, "target_modules": ["gate_proj", "up_proj", "down_proj"])",
        R"("layers_to_transform": [0])", R"("target_parameters": ["experts.gate_proj", "experts.down_proj"])"}) {
    EXPECT_TRUE(same_updates(load_factors(Draft(kFused).set(members).save()), load_factors(kFused))) << members;
  }
}

TEST(TargetsTest, ExpertsThatTheConfigTargetsMustBeThere) {
  for (const std::string targets : {R"(["gate_proj", "up_proj", "down_proj"])", R"("all-linear")", R"(["experts"])",
                                    R"(".*\\.experts\\.\\d+\\.w.")"}) {
    Draft draft(kPerExpert);
    draft.set(R"("target_modules": )" + targets).drop("experts.5.down").drop("experts.6.down");
    EXPECT_TRUE(is_bad(draft, {"adapter_model.safetensors", "lacks the down of experts 5-6 in layer 1"})) << targets;
  }
  Draft draft(kPerExpert);
  draft.drop("experts.0.");
  EXPECT_EQ(notes_on(draft.set(R"("target_modules": ".*experts\\.[1-7]\\..*")")), "");
  EXPECT_TRUE(holds(notes_on(draft.set(R"("target_modules": null)")), {"experts without tensors"}));

  Draft fused(kFused);
  for (auto& [name, factor] : fused.tensors) {
    if (name.find("experts") != name.npos) factor = factor.slice(name.find("lora_A") != name.npos ? 0 : 1, 0, 16);
  }
  EXPECT_TRUE(is_bad(fused, {"8 experts of rank 4", "lacks some experts"}));
}

TEST(TargetsTest, ALostLayerOrProjectionIsSaid) {
  for (const fs::path& source : {kPerExpert, kFused}) {
    EXPECT_TRUE(holds(notes_on(Draft(source).drop("layers.0.")), {"block of layer 0 is not adapted"}));
  }
  EXPECT_TRUE(holds(notes_on(Draft(kFused).drop("experts")), {"block of layers 0-1 is not adapted"}));
  EXPECT_TRUE(holds(notes_on(Draft(kPerExpert).drop("up_proj")), {" up_proj is not adapted"}));
  EXPECT_EQ(notes_on(Draft(kPerExpert).drop("layers.0.").set(R"("layers_to_transform": [1])")), "");
  EXPECT_FALSE(holds(notes_on(Draft(kFused).drop("experts").set(R"("target_parameters": null)")), {"not adapted"}));
}

TEST(TargetsTest, NamesThatTheFamilyNeverHadAreNoLostLayers) {
  for (const std::string model : {"qwen3_moe", "mixtral", "gpt_oss"}) {
    const std::int64_t hidden = load_model(model_of(model)).weights.router.weight.shape[1];
    Draft draft(kPerExpert);  // which targets gate_proj, up_proj and down_proj
    draft.drop("experts").put("base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight", {5, hidden});
    EXPECT_EQ(holds(notes_of(load_factors(draft.save(), model)), {"not adapted"}), model == "qwen3_moe") << model;
  }
}

TEST(TargetsTest, AnAlphaOfZeroIsSaid) {
  EXPECT_TRUE(holds(notes_on(Draft(kFused).set(R"("lora_alpha": 0)")), {"alpha of 0"}));
  EXPECT_TRUE(holds(notes_on(Draft(kFused).set(R"("alpha_pattern": {"down_proj": 0.0})")), {"alpha of 0"}));
}

TEST(TargetsTest, AnotherBaseModelIsSaidAndAnotherBuildOfItIsNot) {
  const Scratch scratch;
  for (const std::string place : {"Qwen3-30B-A3B", "models--Qwen--Qwen3-30B-A3B-FP8/snapshots/1a2b"}) {
    fs::create_directories(scratch / place);
    fs::copy(model_of("qwen3_moe"), scratch / place);
    const LoadedLayer layer = load_model(scratch / place);
    const auto notes_for = [&](const std::string& base) {
      Draft draft(kFused);
      draft.set(R"("base_model_name_or_path": ")" + base + '"');
      return notes_of(formats::load_adapter(draft.save(), *layer.spec, {}));
    };
    for (const std::string base :
         {"Qwen/Qwen3-30B-A3B", "unsloth/qwen3-30b-a3b-bnb-4bit", "/data/Qwen3-30B-A3B/", ""}) {
      EXPECT_EQ(notes_for(base), "") << base;
    }
    for (const std::string base : {"Qwen/Qwen3-30B-A3B-Base", "Qwen/Qwen3-Coder-30B-A3B"}) {
      EXPECT_TRUE(holds(notes_for(base), {"names the base model", base}));
    }
  }
}

TEST(TargetsTest, OnlyNamesOfModelsAreCompared) {
  const std::string qwen = "Qwen/Qwen3-30B-A3B";
  const std::string cached = "models--Qwen--Qwen3-30B-A3B/snapshots/1a2b";
  const std::tuple<std::string, std::string, bool> cases[] = {
      {"model", qwen, false},
      {"base", qwen, false},
      {"qwen3", qwen, false},
      {"checkpoint-500", qwen, false},
      {"Qwen_Qwen3-30B-A3B", qwen, false},
      {"Qwen--Qwen3-30B-A3B", qwen, false},
      {"deepseek-ai_DeepSeek-V3", "deepseek-ai/DeepSeek-V3", false},
      {"Qwen3-30B-A3B", "/opt/ml/input/data/base", false},
      {cached, "/models/Qwen_Qwen3-30B-A3B", false},
      {cached, "models/base", false},
      {"Qwen_Qwen3-30B-A3B-Base", qwen, true},
      {cached, "/models/Qwen3-Coder-30B-A3B", true},
      {cached, "someone/Storyteller-30B", true},
  };
  for (const auto& [place, base, is_said] : cases) {
    const Scratch scratch;
    fs::create_directories(scratch / place);
    fs::copy(model_of("qwen3_moe"), scratch / place);
    Draft draft(kFused);
    draft.set(R"("base_model_name_or_path": ")" + base + '"');
    EXPECT_EQ(!formats::load_adapter(draft.save(), *load_model(scratch / place).spec, {}).notes.empty(), is_said)
        << place << " and " << base;
  }
}

class PrefixTest : public testing::Test {
 protected:
  PrefixTest() {
    draft.set(R"("r": 5, "lora_alpha": 5, "alpha_pattern": {"^model.layers.1.mlp.experts.\\d.up_proj": 15})");
  }

  Draft draft{kPerExpert};
};

TEST_F(PrefixTest, APatternHoldsWherePeftNeverSawThePrefix) {
  for (const std::string prefix : {"base_model.model.model.", "module.base_model.model.model.",
                                   "_orig_mod.base_model.model.base_model.model.model.", "model.language_model.", ""}) {
    Draft renamed(draft.save());
    if (prefix != "base_model.model.model.") renamed.rename("base_model.model.model.", prefix);
    const LoadedFactors loaded = load_factors(renamed.save());
    EXPECT_EQ(loaded.adapter[Target::kUp].scale, 3) << prefix;
    EXPECT_EQ(loaded.adapter[Target::kDown].scale, 1) << prefix;
  }
}

TEST_F(PrefixTest, APatternThatPeftMayOrMayNotHaveMatchedIsRefused) {
  for (const std::string path : {"_orig_mod.model.layers", "model.language_model.layers"}) {
    EXPECT_TRUE(is_bad(Draft(draft.save()).rename("model.layers", path), {"alpha_pattern", "another prefix", path}));
  }
}

TEST_F(PrefixTest, APatternForNumberedExpertsIsNotLostOnAStack) {
  draft.drop("layers.1.mlp.experts");
  draft.put(kAdapterBlock + "experts.up_proj.lora_A.weight", {8, 5, 64});
  draft.put(kAdapterBlock + "experts.up_proj.lora_B.weight", {8, 24, 5});
  EXPECT_TRUE(is_bad(draft, {"alpha_pattern", "experts.0.up_proj", "all experts"}));
}

}  // namespace
}  // namespace moiety::test
