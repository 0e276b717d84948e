// Writers whose files have the same names and shapes. A layout is proved by the files, or asked for.
#include "formats/drafts.hpp"
#include "formats/io/safetensors.hpp"

namespace moiety::test {
namespace {

using Orientation = AdapterLayout::Orientation;
using Columns = AdapterLayout::Columns;
using GateUp = AdapterLayout::GateUp;
using PairOrder = AdapterLayout::PairOrder;

testing::AssertionResult asks_for(const std::string& option, Draft& draft, const std::string& model,
                                  const AdapterLayout& layout = {}) {
  return refused({"adapter_config.json", "do not tell", "option " + option},
                 [&] { load_factors(draft.save(), model, layout); });
}

Draft& exchange_pairs(Draft& draft) {
  return draft.rename("experts.lora_", "experts.outer_")
      .rename("experts.base_layer.", "experts.")
      .rename("experts.outer_", "experts.base_layer.lora_");
}

TEST(OrientationTest, ALoneSquareTargetLoadsOnlyIfEveryPossibleWriterAgrees) {
  constexpr auto kStandard = Orientation::kStandard;
  constexpr auto kSwapped = Orientation::kSwapped;
  const std::string peft_017 = R"("qalora_group_size": 16)";
  const auto version = [](const std::string& number) { return R"("peft_version": ")" + number + '"'; };
  const std::string qwen_vl = "qwen3_vl_moe_transposed_h_eq_i";
  const std::tuple<std::string, std::string, std::optional<Orientation>> rows[] = {
      {kLayouts, R"("written": "by hand")", {}},
      {kLayouts, peft_017, kSwapped},
      {kLayouts, peft_017 + R"(, "ensure_weight_tying": false)", {}},
      {kLayouts, version("0.18.1"), kSwapped},
      {kLayouts, version("0.18.1") + R"(, "use_bdlora": null)", {}},
      {kLayouts, version("0.18.2.dev0"), {}},
      {kLayouts, version("0.19.0"), kSwapped},
      {kLayouts, version("0.19.0") + R"(, "velora_config": null)", {}},
      {kLayouts, version("0.19.1.dev0"), {}},
      {kLayouts, version("0.19.1"), kStandard},
      {kLayouts, version("0.20.1.dev0@1a2b"), kStandard},
      {kLayouts, version("1.0.0"), kStandard},
      {"gpt_oss_layouts", peft_017, kStandard},
      {"gpt_oss_layouts", version("0.18.1"), kStandard},
      {"gpt_oss_layouts", version("0.19.0"), {}},
      {"gpt_oss_layouts", version("0.20.0"), {}},
      {"llama4_multimodal", version("0.19.0"), kStandard},
      {"llama4_multimodal", version("0.19.1"), kSwapped},
      {"llama4_multimodal", version("0.19.1") + R"(, "auto_mapping": {"unsloth_fixed": true})", {}},
      {qwen_vl, peft_017, kStandard},
      {qwen_vl, version("0.20.0"), {}},
  };
  for (const auto& [model, members, expected] : rows) {
    SCOPED_TRACE(model + " " + members);
    const std::int64_t rows_of_a = 2 * load_model(model_of(model)).weights.routed.experts();
    Draft draft(adapter_of(kLayouts, "swapped_down_only_r2"));
    draft.put(kExperts + "lora_A.weight", {rows_of_a, 32}).put(kExperts + "lora_B.weight", {32, rows_of_a});
    draft.erase("peft_version").erase("qalora_group_size").erase("ensure_weight_tying").set(members);
    EXPECT_TRUE(expected || asks_for("orientation", draft, model));
    const LoadedFactors read = load_factors(draft.save(), model, expected ? AdapterLayout() : AdapterLayout{kSwapped});
    for (const Orientation told : {kStandard, kSwapped}) {
      EXPECT_EQ(same_updates(read, load_factors(draft.save(), model, {told})), told == expected.value_or(kSwapped));
    }
  }
}

TEST(OrientationTest, TheOtherTargetsShapesOutrankTheVersion) {
  const LoadedFactors right = load_factors(adapter_of(kLayouts, "swapped_r3"), kLayouts);
  Draft draft(adapter_of(kLayouts, "swapped_r3"));
  EXPECT_TRUE(same_updates(load_factors(draft.set(R"("peft_version": "0.20.0")").save(), kLayouts), right));
  const LoadedFactors told = load_factors(draft.save(), kLayouts, {.orientation = Orientation::kStandard});
  EXPECT_EQ(update_of(told, Target::kUp), update_of(right, Target::kUp));
  EXPECT_NE(update_of(told, Target::kDown), update_of(right, Target::kDown));
  EXPECT_TRUE(holds(notes_of(told), {"show the other one"}));
}

TEST(ColumnsTest, AHintOfTheWriterIsNoProof) {
  for (const auto& [model, name] : {std::pair(kLayouts, "unsloth_undeclared_r2"), {kLayouts, "megatron_r2"}}) {
    const LoadedFactors declared = load_factors(adapter_of(model, name), model);
    Draft draft(adapter_of(model, name));
    EXPECT_FALSE(same_updates(load_factors(draft.save(), model, {.columns = Columns::kRankMajor}), declared));
    EXPECT_TRUE(asks_for("columns", draft.erase("moiety_layout"), model));
    EXPECT_TRUE(same_updates(load_factors(draft.save(), model, {.columns = Columns::kGroupedByExpert}), declared));
  }
}

TEST(ColumnsTest, UnslothsMarkMattersOnlyWhereItsOwnCodeRuns) {
  const auto marked = [](Draft&& draft) -> Draft& { return draft.set(R"("auto_mapping": {"unsloth_fixed": true})"); };
  EXPECT_TRUE(asks_for("columns", marked(Draft(adapter_of("gpt_oss", "both_r4"))), "gpt_oss"));
  EXPECT_TRUE(asks_for("columns", marked(Draft(adapter_of("mixtral", "fused_r3"))), "mixtral"));
  const fs::path olmoe = adapter_of("olmoe", "fused_r7");
  EXPECT_TRUE(same_updates(load_factors(marked(Draft(olmoe)).save(), "olmoe"), load_factors(olmoe, "olmoe")));
}

TEST(ColumnsTest, UnslothsDeclarationSurvivesInAutoMapping) {
  const fs::path source = adapter_of(kLayouts, "unsloth_undeclared_r2");
  Draft draft(source);
  draft.erase("moiety_layout").set(R"("auto_mapping": {"unsloth_fixed": true, "lora_B_layout": "grouped_by_expert"})");
  EXPECT_TRUE(same_updates(load_factors(draft.save(), kLayouts), load_factors(source, kLayouts)));
}

TEST(ColumnsTest, OldPeftWithFullNamesIsNotTakenForMegatron) {
  Draft draft(adapter_of(kLayouts, "swapped_r3"));
  draft.erase("peft_version").set(R"("target_parameters": ["model.layers.1.mlp.experts.gate_up_proj",
                                                            "model.layers.1.mlp.experts.down_proj"])");
  const LoadedFactors loaded = load_factors(draft.save(), kLayouts);
  EXPECT_TRUE(same_updates(loaded, load_factors(adapter_of(kLayouts, "swapped_r3"), kLayouts)));
  EXPECT_EQ(notes_of(loaded), "");
}

TEST(GateUpTest, OnlyPeftsAndSglangsOwnLayoutsTellTheOrder) {
  const std::string model = "gpt_oss_layouts";
  const fs::path source = adapter_of(model, "megatron_r2");
  Draft megatron(source);
  EXPECT_TRUE(asks_for("gate_up", megatron.erase("moiety_layout"), model, {.columns = Columns::kGroupedByExpert}));
  for (const GateUp order : {GateUp::kInterleaved, GateUp::kHalves}) {
    const AdapterLayout told{.columns = Columns::kGroupedByExpert, .gate_up = order};
    EXPECT_EQ(same_updates(load_factors(megatron.save(), model, told), load_factors(source, model)),
              order == GateUp::kHalves);
  }

  const fs::path stacks = adapter_of(model, "stacked_gate_up_r2");
  Draft numbered(stacks);
  for (const std::string factor : {"gate_up_proj.lora_A.weight", "gate_up_proj.lora_B.weight"}) {
    const TensorView stack = numbered.tensors.extract(kExperts + factor).mapped();
    for (int expert = 0; expert < 3; ++expert) {
      numbered.tensors[kExperts + std::to_string(expert) + "." + factor] = stack.select(0, expert);
    }
  }
  EXPECT_TRUE(asks_for("gate_up", numbered, model));
  EXPECT_TRUE(
      same_updates(load_factors(numbered.save(), model, {.gate_up = GateUp::kHalves}), load_factors(stacks, model)));
}

TEST(DeclarationTest, AMisspeltOneIsRefused) {
  for (const std::string value : {R"({"colums": "rank_major"})", R"({"columns": "diagonal"})", R"("swapped")"}) {
    Draft draft(adapter_of("qwen3_moe", "fused_r4"));
    EXPECT_TRUE(refused({"adapter_config.json", "expected"},
                        [&] { load_factors(draft.set(R"("moiety_layout": )" + value).save()); }));
  }
}

TEST(PairOrderTest, GatedExpertsShapesTellIt) {
  // The second has patterns, which must follow their parameter. The last two have a square target.
  for (const auto& [model, name] : {std::pair("qwen3_moe", "fused_r4"),
                                    {"deepseek_v3", "fused_patterns"},
                                    {"qwen3_moe_h_eq_2i", "both_r4"},
                                    {"qwen3_moe_layouts", "swapped_r3"}}) {
    Draft draft(adapter_of(model, name));
    EXPECT_TRUE(
        same_updates(load_factors(exchange_pairs(draft).save(), model), load_factors(adapter_of(model, name), model)))
        << name;
  }
}

TEST(PairOrderTest, UngatedExpertsNeedTheOrientationOrTheOption) {
  const std::string model = "nemotron_h";
  const LoadedFactors right = load_factors(adapter_of(model, "fused_r2"), model);
  Draft draft(adapter_of(model, "fused_r2"));
  draft.set(
      R"("target_parameters": ["model.layers.1.mixer.experts.up_proj", "model.layers.1.mixer.experts.down_proj"])");
  EXPECT_TRUE(same_updates(load_factors(draft.save(), model), right));
  EXPECT_TRUE(same_updates(load_factors(exchange_pairs(draft).save(), model), right));
  EXPECT_TRUE(asks_for("pair_order", draft.erase("peft_version"), model));
  EXPECT_TRUE(same_updates(load_factors(draft.save(), model, {.orientation = Orientation::kStandard}), right));
  EXPECT_TRUE(same_updates(load_factors(draft.save(), model, {.pair_order = PairOrder::kDownFirst}), right));
  EXPECT_FALSE(same_updates(load_factors(draft.save(), model, {.pair_order = PairOrder::kUpFirst}), right));
}

// A per-expert adapter, with its experts' factors moved to a second file.
class SecondFileTest : public testing::Test {
 protected:
  SecondFileTest() {
    draft.drop("experts").put("base_model.model.model.layers.1.self_attn.q_proj.lora_A.weight", {5, 64});
  }

  void write(const std::string& name, const std::map<std::string, TensorView>& contents) {
    std::vector<formats::NamedTensor> named;
    for (const auto& [key, tensor] : contents) named.push_back({key, tensor});
    formats::write_safetensors(draft.save() / name, named);
  }

  const fs::path source = adapter_of("qwen3_moe", "per_expert_r5");
  const Draft whole{source};
  Draft draft{source};
  Tensors tensors;
};

TEST_F(SecondFileTest, KTransformersIsRead) {
  std::map<std::string, TensorView> stacks;
  for (const std::string_view projection : {"gate", "up", "down"}) {
    for (const auto& [ours, pefts] : {std::pair('a', 'A'), {'b', 'B'}}) {
      const auto factor = [&](int expert) {
        return whole.tensors.at(text("{}{}.{}_proj.lora_{}.weight", kExperts, expert, projection, pefts));
      };
      const TensorView stack = tensors.dirty(DType::kF32, {8, factor(0).shape[0], factor(0).shape[1]});
      for (int expert = 0; expert < 8; ++expert) copy(stack.select(0, expert), factor(expert));
      stacks[text("layers.1.experts.{}_lora_{}", projection, ours)] = stack;
    }
  }
  draft.set(R"("target_modules": ["q_proj"], "use_rslora": true)");  // its kernels ignore both
  write("fused_expert_lora.safetensors", stacks);
  EXPECT_TRUE(same_updates(load_factors(draft.save()), load_factors(source)));
  stacks["layers.1.experts.side_lora_a"] = stacks.begin()->second;
  write("fused_expert_lora.safetensors", stacks);
  EXPECT_TRUE(refused(
      {"fused_expert_lora.safetensors", "side_lora_a"}, [&] { load_factors(draft.save()); }, ErrorCode::kUnsupported));
}

TEST_F(SecondFileTest, AnyOtherWithFactorsIsRefused) {
  write("adapter_model_rank1.safetensors", whole.tensors);
  EXPECT_TRUE(refused(
      {"adapter_model_rank1.safetensors", "second file of factors"}, [&] { load_factors(draft.save()); },
      ErrorCode::kUnsupported));
}

TEST_F(SecondFileTest, APickleIsJudgedByTheNamesInIt) {
  const auto pickle = [&](const std::string& key) {
    write_bytes(draft.save() / "router_lora.pt",
                "\x80\x02}X" + std::string{static_cast<char>(key.size()), 0, 0, 0} + key + "q\x01");
  };
  const std::string notes = notes_of(load_factors(draft.save()));
  pickle(kAdapterBlock + "gate.lora_A.weight");
  EXPECT_TRUE(refused(
      {"router_lora.pt", "second file of factors"}, [&] { load_factors(draft.save()); }, ErrorCode::kUnsupported));
  pickle(draft.tensors.begin()->first);
  EXPECT_EQ(notes_of(load_factors(draft.save())), notes) << "a backup";
  pickle("router.weight");
  EXPECT_TRUE(holds(notes_of(load_factors(draft.save())), {"'router_lora.pt' is no part of the adapter"}));
}

TEST_F(SecondFileTest, ABackupOrAnOptimisersStateIsNone) {
  write("backup.safetensors", draft.tensors);
  write("optimizer.safetensors", {{kExperts + "0.up_proj.lora_A.weight.exp_avg", whole.tensors.begin()->second}});
  write_bytes(draft.save() / "downloading.safetensors", "???");
  EXPECT_NO_THROW(load_factors(draft.save()));
}

TEST_F(SecondFileTest, AShardedAdaptersIndexMustListEveryTensor) {
  const Scratch folder(source);
  fs::rename(folder / "adapter_model.safetensors", folder / "one.safetensors");
  Members entries;
  for (const auto& [name, tensor] : whole.tensors) entries[name] = R"("one.safetensors")";
  const auto load = [&] {
    write_bytes(folder / "adapter_model.safetensors.index.json", object_text({{"weight_map", object_text(entries)}}));
    return load_factors(folder.path());
  };
  EXPECT_TRUE(same_updates(load(), load_factors(source)));
  std::erase_if(entries, [](const auto& entry) { return entry.first.find("down_proj") != std::string::npos; });
  EXPECT_TRUE(refused({"one.safetensors", "down_proj", "not in the index"}, load));
}

}  // namespace
}  // namespace moiety::test
