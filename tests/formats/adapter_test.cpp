// From an adapter's files to its factors. The cases show that each layout agrees with PEFT; these show how it is held.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/drafts.hpp"

namespace moiety::test {
namespace {

using Columns = AdapterLayout::Columns;

std::vector<float> counting(std::size_t count) {
  std::vector<float> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

bool is_zero(const std::vector<float>& values) {
  return !values.empty() && std::ranges::all_of(values, [](float value) { return value == 0; });
}

TEST(FusedTest, ExpertOneTakesRowsTwoAndThreeOfAAndColumnsOneAndFiveOfB) {
  Tensors tensors;
  Draft draft(adapter_of("qwen3_moe_h_eq_2i", "gate_up_only_r2"));
  const TensorView a = draft.tensors[kExperts + "lora_A.weight"] = tensors.floats({8, 64}, counting(512));
  const TensorView b = draft.tensors[kExperts + "lora_B.weight"] = tensors.floats({64, 8}, counting(512));
  const LoadedFactors peft = load_factors(draft.save(), "qwen3_moe_h_eq_2i");
  EXPECT_TRUE(same_bits(peft.adapter[Target::kGate].a.select(0, 1), a.slice(0, 2, 2)));
  EXPECT_TRUE(same_bits(peft.adapter[Target::kGate].b.select(0, 1), b.slice(0, 0, 32).slice(1, 1, 2, 4)));
  EXPECT_TRUE(same_bits(peft.adapter[Target::kUp].b.select(0, 1), b.slice(0, 32, 32).slice(1, 1, 2, 4)));
  EXPECT_FALSE(peft.adapter[Target::kDown].defined());
  const LoadedFactors grouped = load_factors(draft.save(), "qwen3_moe_h_eq_2i", {.columns = Columns::kGroupedByExpert});
  EXPECT_TRUE(same_bits(grouped.adapter[Target::kGate].b.select(0, 1), b.slice(0, 0, 32).slice(1, 2, 2)));
}

TEST(FusedTest, TheSameAdapterSavedPerExpertLoadsAlike) {
  const fs::path source = adapter_of("qwen3_moe", "fused_r4");
  const Draft fused(source);
  Draft split(source);
  split.drop("experts").set(R"("target_parameters": null, "target_modules": "all-linear")");
  const auto add = [&](int expert, const std::string& name, const std::string& pair, int first_row, int rows) {
    const std::string path = kExperts + std::to_string(expert) + "." + name;
    split.tensors[path + ".lora_A.weight"] =
        fused.tensors.at(kExperts + pair + "lora_A.weight").slice(0, 4 * expert, 4);
    split.tensors[path + ".lora_B.weight"] =
        fused.tensors.at(kExperts + pair + "lora_B.weight").slice(0, first_row, rows).slice(1, expert, 4, 8);
  };
  for (int expert = 0; expert < 8; ++expert) {
    add(expert, "gate_proj", "base_layer.", 0, 24);
    add(expert, "up_proj", "base_layer.", 24, 24);
    add(expert, "down_proj", "", 0, 64);
  }
  EXPECT_TRUE(same_updates(load_factors(split.save()), load_factors(source)));
}

TEST(FusedTest, GateAndUpHaveOneAAndTheScaleIsPerExpertRank) {
  const LoadedFactors loaded = load_factors(adapter_of("qwen3_moe", "fused_r4"));
  EXPECT_EQ(loaded.adapter[Target::kGate].a, loaded.adapter[Target::kUp].a);
  EXPECT_EQ(loaded.adapter[Target::kGate].scale, 2);
  EXPECT_EQ(notes_of(loaded), "");
  const LoadedFactors swapped = load_factors(adapter_of(kLayouts, "swapped_r3"), kLayouts);
  EXPECT_EQ(swapped.adapter[Target::kGate].a, swapped.adapter[Target::kUp].a);
  EXPECT_FLOAT_EQ(load_factors(adapter_of("qwen3_moe", "fused_rslora_r3")).adapter[Target::kDown].scale,
                  5 / std::sqrt(3.0F));
}

TEST(FusedTest, ShapesNameALonePairWhenTheConfigDoesNot) {
  for (const auto& [model, name] : {std::pair("qwen3_moe_h_eq_2i", "gate_up_only_r2"), {"llama4", "down_only_r3"}}) {
    for (const char* targets : {"null", R"(["gate_up_proj", "down_proj"])"}) {
      Draft draft(adapter_of(model, name));
      draft.set(std::string(R"("target_parameters": )") + targets);
      EXPECT_TRUE(same_updates(load_factors(draft.save(), model), load_factors(adapter_of(model, name), model)))
          << name;
    }
  }
}

TEST(FusedTest, ALonePairOfUngatedExpertsMustBeNamed) {
  for (const char* targets : {"null", R"(["up_proj", "down_proj"])"}) {
    Draft draft(adapter_of("nemotron_h_latent", "up_only_r2"));
    draft.set(std::string(R"("target_parameters": )") + targets);
    EXPECT_TRUE(refused({"adapter_config.json", "target_parameters", "experts.lora_A"},
                        [&] { load_factors(draft.save(), "nemotron_h_latent"); }));
  }
}

TEST(FusedTest, ATargetThatHasLostItsPairIsSaid) {
  for (const auto& [lost, name] : {std::pair("experts.base_layer.", "gate_up_proj"), {"experts.lora_", "down_proj"}}) {
    Draft draft(adapter_of("qwen3_moe", "fused_r4"));
    EXPECT_TRUE(holds(notes_of(load_factors(draft.drop(lost).save())), {std::string(" ") + name + " is not adapted"}));
  }
  EXPECT_EQ(notes_of(load_factors(adapter_of("llama4", "down_only_r3"), "llama4")), "");
}

TEST(StackedTest, SharedFactorsAreStoredOnceAndEqualTheirCopies) {
  for (const char* name : {"shared_outer_r3", "shared_outer_numbered_r2"}) {
    const LoadedFactors loaded = load_factors(adapter_of(kLayouts, name), kLayouts);
    const auto counts = [&](Target t) { return Shape{loaded.adapter[t].a.shape[0], loaded.adapter[t].b.shape[0]}; };
    EXPECT_EQ(counts(Target::kGate), (Shape{1, 4}));
    EXPECT_EQ(counts(Target::kUp), (Shape{1, 4}));
    EXPECT_EQ(counts(Target::kDown), (Shape{4, 1}));
    Draft copies(adapter_of(kLayouts, name));
    for (auto& [key, tensor] : copies.tensors) {
      if (tensor.ndim == 3 && tensor.shape[0] == 1) tensor = tensor.select(0, 0).repeat(0, 4);
    }
    EXPECT_TRUE(same_updates(loaded, load_factors(copies.save(), kLayouts)));
  }
}

TEST(StackedTest, AnExpertWithoutItsOwnFactorIsLeftAlone) {
  Draft draft(adapter_of(kLayouts, "shared_outer_numbered_r2"));
  const LoadedFactors whole = load_factors(draft.save(), kLayouts);
  draft.drop("experts.2.").set(R"("exclude_modules": ".*experts.2..*")");
  const LoadedFactors part = load_factors(draft.save(), kLayouts);
  for (const Target target : {Target::kGate, Target::kDown}) {
    EXPECT_TRUE(is_zero(update_of(part, target, 2)));
    EXPECT_EQ(update_of(part, target, 3), update_of(whole, target, 3));
  }
}

TEST(PerExpertTest, AnySubsetOfExpertsAndProjectionsLoads) {
  const LoadedFactors whole = load_factors(adapter_of("qwen3_moe", "per_expert_r5"));
  Draft draft(adapter_of("qwen3_moe", "per_expert_r5"));
  draft.drop("gate_proj").set(R"("target_modules": ["6.up_proj", "down_proj"])");
  for (const char* expert : {"0", "1", "2", "3", "4", "5", "7"}) draft.drop(std::string("experts.") + expert + ".up");
  const LoadedFactors part = load_factors(draft.save());
  EXPECT_FALSE(part.adapter[Target::kGate].defined());
  for (int expert = 0; expert < 8; ++expert) {
    EXPECT_EQ(is_zero(update_of(part, Target::kUp, expert)), expert != 6);
  }
  EXPECT_EQ(update_of(part, Target::kUp, 6), update_of(whole, Target::kUp, 6));
  EXPECT_EQ(part.adapter[Target::kUp].b.dtype, DType::kBF16);
}

TEST(PerExpertTest, RanksArePaddedAndOnlyAScaleThatVariesIsFolded) {
  const fs::path source = adapter_of("olmoe", "per_expert_patterns");
  const Draft file(source);
  const LoadedFactors loaded = load_factors(source, "olmoe");
  EXPECT_FLOAT_EQ(loaded.adapter[Target::kGate].scale, 2.5F / 3);
  EXPECT_FLOAT_EQ(loaded.adapter[Target::kUp].scale, 6.0F / 5);
  const Lora& down = loaded.adapter[Target::kDown];  // expert 2 has rank 1, and the others 3
  EXPECT_EQ(down.scale, 1);
  EXPECT_EQ(shape_of(down.b), (Shape{7, 38, 3}));
  std::vector<float> scaled = values_of(file.tensors.at(kExperts + "2.down_proj.lora_B.weight"));
  for (float& value : scaled) value *= 6;
  EXPECT_EQ(values_of(down.b.select(0, 2).slice(1, 0, 1)), scaled);
  EXPECT_TRUE(is_zero(values_of(down.b.select(0, 2).slice(1, 1, 2))));
  EXPECT_TRUE(is_zero(values_of(down.a.select(0, 2).slice(0, 1, 2))));
}

TEST(AdapterTest, OnlyTheLocalExpertsAreKept) {
  const std::vector<int> local{5, 2};
  const LoadedLayer layer = formats::load_layer({.folder = model_of("olmoe"), .index = 1, .local_experts = local});
  for (const char* name : {"fused_r7", "per_expert_patterns"}) {
    const LoadedFactors whole = load_factors(adapter_of("olmoe", name), "olmoe");
    const LoadedFactors part = formats::load_adapter(adapter_of("olmoe", name), *layer.spec, {});
    EXPECT_EQ(part.adapter[Target::kDown].a.shape[0], 2);
    for (const int at : {0, 1})
      EXPECT_EQ(update_of(part, Target::kDown, at), update_of(whole, Target::kDown, local[at]));
  }
}

TEST(AdapterTest, PatternsSeeAParametersNameOrAModules) {
  const std::string model = "qwen3_moe_router_lora";
  Draft draft(adapter_of(model, "router_and_experts_r2"));
  const auto router_scale = [&] { return load_factors(draft.save(), model).adapter[Target::kRouter].scale; };
  draft.set(R"("alpha_pattern": {"gate": 10, "^model.layers.1.mlp.gate.weight": 6})");
  EXPECT_EQ(router_scale(), 3);
  draft.set(R"("target_parameters": ["gate_up_proj", "down_proj"], "target_modules": ["gate"])");
  EXPECT_EQ(router_scale(), 5);
}

TEST(AdapterTest, ItIsMatchedByLayerAndRoleNotByName) {
  const fs::path source = adapter_of("mixtral", "per_expert_r8");
  const std::pair<std::string, std::string> renamings[] = {
      {"block_sparse_moe", "mlp"}, {".w3.", ".up_proj."},      {"model.layers", "model.language_model.layers"},
      {"base_model.model.", ""},   {"model.layers", "layers"}, {"lora_A.", "lora_A.default."}};
  for (const auto& [from, to] : renamings) {
    Draft draft(source);
    EXPECT_TRUE(same_updates(load_factors(draft.rename(from, to).save(), "mixtral"), load_factors(source, "mixtral")))
        << to;
  }
}

TEST(AdapterTest, AnUntidyConfigLoads) {
  const Scratch folder(adapter_of("qwen3_moe", "fused_r4"));
  write_bytes(
      folder / "adapter_config.json",
      "\xEF\xBB\xBF{\r\n\"peft_type\": \"LORA\", \"r\": 4.0, \"lora_alpha\": 1, \"rank_pattern\": null,\r\n"
      "\"alpha_pattern\": {\".*\": 3, \"down_proj\": 5, \".*\": 8.0}, \"use_rslora\": null, \"new\": Infinity,\r\n"
      "\"use_dora\": null, \"lora_dropout\": NaN, \"peft_version\": 20, \"init_lora_weights\": \"gaussian\"}\r\n");
  EXPECT_TRUE(same_updates(load_factors(folder.path()), load_factors(adapter_of("qwen3_moe", "fused_r4"))));
}

TEST(AdapterTest, AnAbsentAlphaIsPeftsDefaultAndIsSaid) {
  Draft draft(adapter_of("qwen3_moe", "per_expert_r5"));
  const LoadedFactors loaded = load_factors(draft.erase("lora_alpha").save());
  EXPECT_FLOAT_EQ(loaded.adapter[Target::kUp].scale, 8.0F / 5);
  EXPECT_TRUE(holds(notes_of(loaded), {"lora_alpha"}));
}

TEST(AdapterTest, NothingForThisLayerIsANoOpWithANote) {
  Draft attention_only(adapter_of("qwen3_moe", "fused_r4"));
  attention_only.drop("experts").set(R"("use_dora": true)").put("base_model.model.lm_head.weight", {32, 64});
  Draft other_layer(adapter_of("qwen3_moe", "fused_r4"));
  other_layer.drop("layers.1.").put("base_model.model.model.layers.0.mlp.gate.weight", {8, 64});
  for (Draft* draft : {&attention_only, &other_layer}) {
    const LoadedFactors loaded = load_factors(draft->save());
    EXPECT_TRUE(std::ranges::none_of(loaded.adapter.targets, &Lora::defined));
    EXPECT_TRUE(holds(notes_of(loaded), {"nothing for the MoE block of layer 1"}));
  }
}

TEST(AdapterTest, PredictionLayersAndVisionTowersLieOutside) {
  const fs::path source = adapter_of("deepseek_v3", "fused_patterns");
  Draft model(model_of("deepseek_v3"));
  Draft draft(source);
  for (const std::string prefix : {"model.layers.2.", "mtp.layers.1.", "model.visual.blocks.1."}) {
    draft.put("base_model.model." + prefix + "mlp.experts.0.up_proj.lora_A.weight", {2, 5});
  }
  const LoadedLayer layer = load_model(model.set(R"("num_nextn_predict_layers": 1)").save());
  EXPECT_TRUE(same_updates(formats::load_adapter(draft.save(), *layer.spec, {}), load_factors(source, "deepseek_v3")));
}

}  // namespace
}  // namespace moiety::test
