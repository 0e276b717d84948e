#include "moiety/inspect.hpp"

#include <nlohmann/json.hpp>

#include "formats/drafts.hpp"

namespace moiety::test {
namespace {

const std::string kSharded = "qwen3_next_sharded";

Json facts(const fs::path& folder, const InspectOptions& options = {}) {
  return Json::parse(inspect(folder, options).json);
}

TEST(InspectTest, DescribesAModel) {
  const Report report = inspect(model_of("deepseek_v3"));
  EXPECT_TRUE(holds(Json::parse(report.json).dump(),
                    {R"("kind":"model")", R"("family":"deepseek_v3","layers":2,"moe_layers":[1],"hidden_size":48)",
                     R"("experts":16,"top_k":4,"expert_width":16,"shared_width":32)", R"("format":"bf16")",
                     R"("groups":4,"top_groups":2,"scaling_factor":2.5)", R"("missing_files":[],"refused":[])"}));
  std::size_t held = 0;
  for (const Tensor& tensor : load_model(model_of("deepseek_v3")).storage) held += tensor.bytes();
  EXPECT_EQ(Json::parse(report.json)["layer_bytes"], held);
  EXPECT_TRUE(
      holds(report.text, {"deepseek_v3", "1 (of 2 layers)", "16 of width 16, 4 for each token", "bf16", " kB"}));
}

TEST(InspectTest, AModelThatWouldBeRefusedIsStillDescribed) {
  Draft draft(model_of("qwen3_moe"));
  draft.set(R"("quantization_config": {"quant_method": "awq"})").put(kBlock + "experts.0.up_proj.qzeros", {2});
  const Report report = inspect(draft.save());
  EXPECT_TRUE(holds(Json::parse(report.json).dump(),
                    {R"("format":"awq")", R"("loadable_layers":[0])", R"({"layer":1,)", "qzeros"}));
  EXPECT_TRUE(holds(report.text, {"refused", "layer 1: ", "qzeros"}));
}

TEST(InspectTest, WhatCannotBeDescribedThrows) {
  const Scratch folder(model_of("olmoe"));
  fs::resize_file(folder / "model.safetensors", 20'000);
  EXPECT_TRUE(refused({"model.safetensors", "truncated"}, [&] { inspect(folder.path()); }));
  fs::remove(folder / "config.json");
  EXPECT_TRUE(refused({"neither config.json nor adapter_config.json"}, [&] { inspect(folder.path()); }));
}

TEST(InspectTest, TheListedFilesAreAllThatALayerNeedsAndEachIsNeeded) {
  const fs::path source = model_of(kSharded);
  const Scratch partial;
  fs::copy(source / "config.json", partial.path());
  EXPECT_EQ(files_for_layer(partial.path(), 1), std::vector<std::string>{"model.safetensors"});
  fs::copy(source / "model.safetensors.index.json", partial.path());
  const std::vector<std::string> files = files_for_layer(partial.path(), 1);
  EXPECT_GT(files.size(), 1);
  EXPECT_EQ(facts(partial.path())["loadable_layers"].dump(), "[]");
  for (const std::string& file : files) fs::copy(source / file, partial.path());
  EXPECT_TRUE(same_weights(load_model(partial.path()), load_model(source)));
  EXPECT_EQ(facts(partial.path())["loadable_layers"].dump(), "[1]");
  EXPECT_EQ(facts(partial.path())["missing_files"].size(), 5 - files.size());
  EXPECT_TRUE(holds(inspect(partial.path()).text, {"missing files", "model-00001-of-00005"}));
  for (const std::string& file : files) {
    fs::remove(partial / file);
    EXPECT_TRUE(refused({file, "missing"}, [&] { load_model(partial.path()); }));
    fs::copy(source / file, partial.path());
  }
  EXPECT_TRUE(refused(
      {"no MoE block"}, [&] { files_for_layer(partial.path(), 0); }, ErrorCode::kInvalidArgument));
}

TEST(InspectTest, DescribesAnAdapterWithoutItsModel) {
  const Report report = inspect(adapter_of("qwen3_moe", "fused_r4"));
  const Json value = Json::parse(report.json);
  EXPECT_TRUE(
      holds(value["applied"].dump(),
            {R"([{"layers":[0,1],"targets":[{"target":"gate_up","layout":"fused","experts":8,"ranks":[4],)"
             R"("scales":[2.0],"dtypes":["f32"],"orientation":null,"columns":"rank_major"},{"target":"down")"}));
  EXPECT_EQ(value["outside"].dump(), R"([{"module":"model.layers.*.self_attn.q_proj","tensors":4,"bytes":2560}])");
  EXPECT_EQ(value["moe_bytes"], 2 * 4 * 32 * (64 + 48 + 24 + 64));
  EXPECT_TRUE(holds(report.text, {"layers 0-1", "gate_up", "rank 4, scale 2", "outside MoE", "self_attn.q_proj"}));
  EXPECT_TRUE(holds(inspect(adapter_of("olmoe", "per_expert_patterns")).text, {"rank 1 to 3", "per_expert over 7"}));
}

TEST(InspectTest, EveryCasesAdapterIsAppliedWithOrWithoutItsModelAndWithLoadingsNotes) {
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(kCases)) {
    if (entry.path().filename() != "adapter_config.json") continue;
    const fs::path folder = entry.path().parent_path();
    const fs::path model = folder.parent_path().parent_path() / "model";
    const int layer = Json::parse(read_bytes(model.parent_path() / "case.json"))["layer"];
    SCOPED_TRACE(folder);
    const Json alone = facts(folder);
    const Json checked = facts(folder, {.model = model});
    EXPECT_EQ(alone["refused"].dump() + checked["refused"].dump(), "[][]");
    EXPECT_FALSE(checked["applied"].empty());
    EXPECT_EQ(alone["outside"].dump(), checked["outside"].dump());
    std::vector<std::string> notes;
    for (const Json& note : checked["notes"]) notes.push_back(folder.string() + ": " + note.get<std::string>());
    EXPECT_EQ(formats::load_adapter(folder, *load_model(model, layer).spec, {}).notes, notes);
  }
}

TEST(InspectTest, ShowsALayoutThatIsInDoubtAndWhatAnOptionChanges) {
  Draft draft(adapter_of("qwen3_moe_layouts", "swapped_down_only_r2"));
  InspectOptions options{.model = model_of("qwen3_moe_layouts")};
  EXPECT_TRUE(holds(inspect(draft.save(), options).text, {", swapped, rank_major"}));
  const fs::path folder = draft.erase("peft_version").save();
  EXPECT_TRUE(holds(inspect(folder).text, {"notes", "give a model"}));
  EXPECT_TRUE(holds(inspect(folder, options).text, {"refused", "down is square", "--adapter-orientation"}));
  options.layout = {AdapterLayout::Orientation::kStandard, AdapterLayout::Columns::kGroupedByExpert};
  EXPECT_TRUE(holds(inspect(folder, options).text, {", standard, grouped_by_expert"}));
}

TEST(InspectTest, ShowsWhatWouldBeRefused) {
  Draft draft(adapter_of("qwen3_moe", "per_expert_r5"));
  const Json dora = facts(draft.put(kAdapterBlock + "experts.0.up_proj.lora_magnitude_vector", {24}).save());
  EXPECT_TRUE(holds(dora["applied"].dump(), {R"("layers":[0])"}));
  EXPECT_TRUE(holds(dora["refused"].dump(), {R"("layer":1)", "DoRA"}));
  EXPECT_TRUE(holds(inspect(draft.set(R"("use_qalora": true)").save()).text, {"nothing", "every layer", "use_qalora"}));
  EXPECT_TRUE(
      holds(inspect(adapter_of("olmoe", "fused_r7"), {.model = model_of("qwen3_moe")}).text, {"another model"}));
}

}  // namespace
}  // namespace moiety::test
