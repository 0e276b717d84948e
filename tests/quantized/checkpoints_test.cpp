// Quantised checkpoints beyond the committed cases, which tests/layer runs: their variants, and what is refused.
#include <algorithm>
#include <span>

#include "core/text.hpp"
#include "formats/drafts.hpp"
#include "moiety/inspect.hpp"
#include "support/quantized.hpp"
#include "support/rig.hpp"

namespace moiety::test {
namespace {

const std::string kMlp = "model.layers.0.mlp.";
const std::string kUp = kMlp + "experts.1.up_proj.";
const std::string kSymmetric = "quant_gptq4_sym_g32";
const std::string kAutoRound =
    R"("quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "group_size": 32, )";
constexpr ErrorCode kLacking = ErrorCode::kUnsupported;

class QuantizedCheckpoint : public testing::Test {
 protected:
  static LoadedLayer load(const std::string& name) { return load_model(model_of(name), 0); }
  static LoadedLayer load(Draft& draft) { return load_model(draft.save(), 0); }
  static std::function<void()> loading(Draft& draft) {
    return [&draft] { load(draft); };
  }
  static Draft& configure(Draft& draft, const std::string& members) {
    return draft.set("\"quantization_config\": {" + members + "}");
  }
  static std::span<std::uint32_t> words_of(const TensorView& view) {
    return {static_cast<std::uint32_t*>(view.data), static_cast<std::size_t>(view.elements())};
  }
  bool same_values(const Projection& first, const Projection& second) {
    return same_bits(dequantized(tensors, first), dequantized(tensors, second));
  }

  Tensors tensors;
};

TEST_F(QuantizedCheckpoint, ALayerTakesLittleMoreThanItsBytesOnDisk) {
  int count = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(kCases)) {
    if (!entry.is_directory() || !entry.path().filename().string().starts_with("quant_")) continue;
    const double layer_bytes =
        *formats::number_of(formats::member(*json(inspect(entry.path() / "model").json), "layer_bytes"));
    for (const std::string backend : {"reference", "cpu"}) {  // the GPU pads shapes as small as these
      LoadOptions options;
      options.backend = backend;
      options.max_adapters = 0;
      const Layer layer = Layer::load(entry.path() / "model", 0, options);
      EXPECT_LE(layer.bytes(), 1.1 * layer_bytes) << entry.path() << " on " << backend;
      ++count;
    }
  }
  EXPECT_GE(count, 24);
}

TEST_F(QuantizedCheckpoint, AKeyThatWeDoNotKnowIsRefusedUnlessItIsOff) {
  const std::pair<std::string, std::string> configs[] = {
      {kSymmetric, R"("quant_method": "gptq", "group_size": 32, KEY)"},
      {kSymmetric, R"("quant_method": "gptq", "group_size": 32, "dynamic": {"+:.*": {KEY}})"},
      {kSymmetric, kAutoRound + "KEY"},
      {kSymmetric, kAutoRound + R"("extra_config": {"lm_head": {KEY}})"},
      {"quant_ct_fp8_channel", R"("quant_method": "fp8", "dynamic": {"+:.*": {KEY}})"},
      {"quant_awq4_g64", R"("quant_method": "awq", "group_size": 64, KEY)"},
      {"quant_awq4_g64", R"("quant_method": "awq", "group_size": 64, "dynamic": {"+:.*": {KEY}})"},
      {"quant_ct_fp8_channel", R"("quant_method": "fp8", KEY)"},
      {"quant_ct_fp8_channel", R"("quant_method": "compressed-tensors", KEY)"},
      {"quant_ct_fp8_channel", R"("quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {KEY}}})"},
      {"quant_nvfp4_modelopt", R"("quant_algo": "NVFP4", KEY)"},
      {"quant_mxfp4_gpt_oss", R"("quant_method": "mxfp4", KEY)"},
  };
  for (const auto& [name, config] : configs) {
    Draft draft(model_of(name));
    const auto with = [&](const std::string& member) -> Draft& {
      return configure(draft, std::string(config).replace(config.find("KEY"), 3, member));
    };
    for (const std::string value : {"true", "0", R"("inverse")"}) {
      EXPECT_TRUE(refused({"config.json", "unknown key 'novel'"}, loading(with(R"("novel": )" + value)),
                          ErrorCode::kUnsupported))
          << config;
    }
    EXPECT_TRUE(same_weights(load(with(R"("novel": null, "newer": false, "newest": {})")), load(name))) << config;
  }
}

TEST_F(QuantizedCheckpoint, TheUsualWritersHarmlessKeysLoad) {
  const std::pair<std::string, std::string> configs[] = {
      {kSymmetric, R"("quant_method": "gptq", "bits": 4, "group_size": 32, "sym": true, "damp_percent": 0.01,
                      "true_sequential": true, "static_groups": true, "model_file_base_name": "model", "batch_size": 1,
                      "dataset": "c4", "use_exllama": true, "exllama_config": {"version": 1}, "use_cuda_fp16": true,
                      "cache_block_outputs": true, "modules_in_block_to_quantize": [["mlp.experts.0.up_proj"]],
                      "method": "gptq", "meta": {"uri": "x", "anything": 1}, "pack_dtype": "int32", "pack_impl": "cpu")"},
      {kSymmetric, R"("quant_method": "gptq", "group_size": 32, "provider": "auto-round", "autoround_version": "0.16.1",
                      "data_type": "int", "iters": 1000, "nsamples": 512, "low_gpu_mem_usage": true, "lr": 0.001)"},
      {"quant_awq4_g64", R"("quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM", "zero_point": true,
                            "backend": "autoawq", "do_fuse": false, "modules_to_not_convert": ["gate"])"},
      {"quant_ct_fp8_channel", R"("quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic",
                                  "scale_fmt": "ue8m0", "weight_per_tensor": false, "ignored_layers": ["lm_head"])"},
      {"quant_nvfp4_modelopt", R"("quant_method": "modelopt", "quant_algo": "NVFP4", "producer": {"name": "modelopt"},
                                  "kv_cache_scheme": "FP8", "kv_cache_quant_algo": "FP8", "group_size": 16,
                                  "quant_library": "modelopt")"},
  };
  for (const auto& [name, config] : configs) {
    Draft draft(model_of(name));
    EXPECT_TRUE(same_weights(load(configure(draft, config)), load(name))) << config;
  }
}

TEST_F(QuantizedCheckpoint, AWeightThatOverflowsF16IsRefused) {
  Draft draft(model_of("quant_ct_fp8_channel"));
  const auto load_as = [&](DType dtype) { formats::load_layer({.folder = draft.save(), .dtype = dtype}); };
  fill(draft.tensors.at(kUp + "weight_scale").select(0, 3), 1024);
  EXPECT_NO_THROW(load_as(DType::kBF16));
  EXPECT_TRUE(refused({kUp + "weight", "not finite as f16"}, [&] { load_as(DType::kF16); }));
  std::memset(draft.tensors.at(kUp + "weight").select(0, 3).data, 0x38, draft.tensors.at(kUp + "weight").shape[1]);
  EXPECT_NO_THROW(load_as(DType::kF16)) << "a large scale is no fault where its codes are all 1";
}

TEST_F(QuantizedCheckpoint, RepackedTensorsAreFreed) {
  LoadOptions options;
  options.backend = "cpu";
  LayerRig rig(Layer::load(model_of("quant_gptq4_act_order_asym"), 0, options));
  const Projection& up = rig.layer.weights().routed.up;
  EXPECT_EQ(up.weight.data, nullptr);
  EXPECT_EQ(up.quantization.scales.data, nullptr);
  const LayerBatch batch{.input = tensors.random(DType::kF32, {4, up.in()})};
  const TensorView before = rig.run(batch);
  rig.layer.weights_changed();
  EXPECT_TRUE(same_bits(rig.run(batch), before));
}

TEST_F(QuantizedCheckpoint, WhatSaysNothingIsDropped) {
  const LoadedLayer layer = load(kSymmetric);
  const Quantization& form = layer.weights.routed.up.quantization;
  EXPECT_FALSE(form.zeros.defined() || form.group_index.defined() || form.global_scale.defined());
  EXPECT_EQ(form.scales.dtype, DType::kF16);
  EXPECT_EQ(form.dtype, DType::kF16);
  EXPECT_EQ(load("quant_ct_int4_sym_g32").weights.routed.dtype(), DType::kBF16);
}

TEST_F(QuantizedCheckpoint, InspectNamesTheFormat) {
  EXPECT_TRUE(holds(inspect(model_of(kSymmetric)).text, {"gptq", "int4 in groups of 32, with f16 scales"}));
  EXPECT_TRUE(holds(formats::json_text(*json(inspect(model_of("quant_fp8_block")).json)),
                    {R"("format":"fp8","weights":"fp8 in blocks of 128 x 128, with f32 scales")", R"("refused":[])"}));
}

TEST_F(QuantizedCheckpoint, LocalExpertsAndThreadsChangeNoValue) {
  for (const std::string name : {"quant_gptq4_act_order_asym", "quant_mxfp4_gpt_oss", "quant_ct_nvfp4"}) {
    const std::vector<int> local{3, 1};
    const LoadedLayer part = formats::load_layer({.folder = model_of(name), .local_experts = local, .threads = 3});
    const TensorView whole = dequantized(tensors, load(name).weights.routed.up);
    const TensorView values = dequantized(tensors, part.weights.routed.up);
    for (const int index : {0, 1}) EXPECT_TRUE(same_bits(values.select(0, index), whole.select(0, local[index])));
  }
}

TEST_F(QuantizedCheckpoint, AZeroPointOfZeroInGptqNeedsAKnownWriter) {
  Draft draft(model_of(kSymmetric));
  words_of(draft.tensors.at(kUp + "qzeros"))[0] = 0x88888705U - 0x11111111U;
  EXPECT_TRUE(refused({"up_proj.qweight", "zero point of 0", "gptqmodel"}, loading(draft), kLacking));
  configure(draft, R"("quant_method": "gptq", "group_size": 32, "meta": {"quantizer": ["gptqmodel:1.4.0"]})");
  const LoadedLayer layer = load(draft);
  const TensorView zeros = layer.weights.routed.up.quantization.zeros;
  EXPECT_EQ(ids_of(zeros.select(0, 1).select(1, 0).slice(0, 0, 4)), (Shape{5, 0, 7, 8}));
}

TEST_F(QuantizedCheckpoint, EachProjectionHasItsOwnFormat) {
  Draft draft(model_of(kSymmetric));
  for (int expert = 0; expert < 4; ++expert) {
    const std::string gate = text("{}experts.{}.gate_proj.", kMlp, expert);
    draft.drop(gate).put(gate + "weight", {96, 128}, DType::kF16);
    const std::string down = text("{}experts.{}.down_proj.", kMlp, expert);
    draft.drop(down + "g_idx").put(down + "qweight", {24, 128}, DType::kI32).put(down + "qzeros", {2, 32}, DType::kI32);
    draft.put(down + "scales", {2, 128}, DType::kF16);
  }
  configure(draft, R"("quant_method": "gptq", "group_size": 32, "checkpoint_format": "gptq_v2",
                      "dynamic": {"+:.*down_proj": {"bits": 8, "group_size": 64}})");
  const ExpertWeights routed = load(draft).weights.routed;
  EXPECT_FALSE(routed.gate.quantized());
  EXPECT_EQ(routed.up.quantization.format, WeightFormat::kInt4);
  EXPECT_EQ(routed.down.quantization.format, WeightFormat::kInt8);
  EXPECT_EQ(routed.down.quantization.group_size, 64) << "its last group is partial";
}

TEST_F(QuantizedCheckpoint, AQuantisedRouterIsDequantised) {
  const std::string name = "quant_ct_int4_sym_g32";
  Draft draft(model_of(name));
  draft.drop(kMlp + "gate.weight");
  for (const std::string leaf : {"weight_packed", "weight_scale"}) {
    draft.tensors[kMlp + "gate." + leaf] = draft.tensors.at(kUp + leaf).slice(0, 0, 4);
  }
  const LoadedLayer layer = load(draft);
  const TensorView rows = dequantized(tensors, layer.weights.routed.up).select(0, 1).slice(0, 0, 4);
  EXPECT_TRUE(same_bits(layer.weights.router.weight, rows));
}

TEST_F(QuantizedCheckpoint, GateAndUpMayBeOneModule) {
  for (const std::string name : {"quant_awq4_g64", "quant_ct_fp8_channel"}) {
    Draft draft(model_of(name));
    const int axis = name == "quant_awq4_g64" ? 1 : 0;
    for (const auto& [key, gate] : std::map(draft.tensors)) {
      const std::size_t at = key.find("gate_proj");
      if (at == std::string::npos) continue;
      Shape shape = shape_of(gate);
      shape[axis] *= 2;
      const TensorView both = tensors.dirty(gate.dtype, shape);
      copy(both.split(axis, 2).select(axis, 0), gate);
      copy(both.split(axis, 2).select(axis, 1), draft.tensors.at(std::string(key).replace(at, 4, "up")));
      draft.tensors[std::string(key).replace(at, 4, "gate_up")] = both;
    }
    const LoadedLayer fused = load(draft.drop(".gate_proj").drop(".up_proj"));
    const LoadedLayer apart = load(name);
    EXPECT_TRUE(same_values(fused.weights.routed.gate, apart.weights.routed.gate)) << name;
    EXPECT_TRUE(same_values(fused.weights.routed.up, apart.weights.routed.up)) << name;
  }
}

TEST_F(QuantizedCheckpoint, Fp8ScalesMayBeOneForAMatrixOrPowersOfTwo) {
  Draft whole(model_of("quant_ct_fp8_channel"));
  for (auto& [name, tensor] : whole.tensors) {
    if (name.ends_with("weight_scale")) tensor = tensors.floats({1}, {0.25F});
  }
  const LoadedLayer layer = load(whole.put(kUp + "input_scale", {1}));
  EXPECT_EQ(layer.weights.routed.up.quantization.block_rows, 80);
  EXPECT_EQ(values_of(layer.weights.routed.up.quantization.scales), std::vector<float>(4, 0.25F));
  EXPECT_TRUE(same_weights(load(configure(whole, R"("quant_method": "modelopt", "quant_algo": "FP8")")), layer));

  Draft floats(model_of("quant_fp8_block"));
  Draft bytes(model_of("quant_fp8_block"));
  for (auto& [name, tensor] : floats.tensors) {
    if (!name.ends_with("scale_inv")) continue;
    fill(tensor, 0.125F);
    bytes.tensors[name] = tensors.random_ids(shape_of(tensor), 124, 124, DType::kU8);
  }
  EXPECT_TRUE(same_values(load(floats).weights.routed.down, load(bytes).weights.routed.down));
}

TEST_F(QuantizedCheckpoint, Fp8ExpertsMayBeStackedEitherWayRound) {
  const std::string experts = "model.language_model.layers.1.mlp.experts.";
  const QuantizeOptions blocks{WeightFormat::kFp8, 32};
  const QuantizedProjection gate_up = quantize(tensors.random(DType::kBF16, {4, 128, 128}), blocks);
  const QuantizedProjection down = quantize(tensors.random(DType::kBF16, {4, 128, 64}), blocks);
  for (const int axis : {1, 2}) {
    Draft draft(model_of("qwen3_moe"));
    draft.set(R"("model_type": "qwen3_vl_moe")");
    draft.set(R"("text_config": {"model_type": "qwen3_vl_moe_text", "num_hidden_layers": 2, "num_experts": 4,
                                 "num_experts_per_tok": 2, "hidden_size": 128, "moe_intermediate_size": 64})");
    draft.tensors = {{experts + "gate_up_proj", gate_up.weight.view().transpose(1, axis)},
                     {experts + "gate_up_proj_scale_inv", gate_up.scales.view().transpose(1, axis)},
                     {experts + "down_proj", down.weight.view().transpose(1, axis)},
                     {experts + "down_proj_scale_inv", down.scales.view().transpose(1, axis)}};
    draft.put("model.language_model.layers.1.mlp.gate.weight", {4, 128});
    const LoadedLayer layer =
        load_model(configure(draft, R"("quant_method": "fp8", "weight_block_size": [32, 32])").save());
    const TensorView both = dequantized(tensors, gate_up.projection);
    EXPECT_TRUE(same_bits(dequantized(tensors, layer.weights.routed.gate), both.slice(1, 0, 64)));
    EXPECT_TRUE(same_bits(dequantized(tensors, layer.weights.routed.up), both.slice(1, 64, 64)));
    EXPECT_TRUE(same_values(layer.weights.routed.down, down.projection));
  }
}

TEST_F(QuantizedCheckpoint, Int8MayBeSignedBytes) {
  Draft draft(model_of("quant_ct_fp8_channel"));
  for (auto& [name, tensor] : draft.tensors) {
    if (tensor.dtype == DType::kF8E4M3) tensor.dtype = DType::kU8;
  }
  const auto load_signed = [&](const std::string& symmetric) {
    configure(draft, R"("quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"all":
      {"weights": {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": )" +
                         symmetric + "}}}");
    const fs::path file = draft.save() / "model.safetensors";
    std::string bytes = read_bytes(file);
    const std::string unsigned_bytes = R"("dtype":"U8")";
    for (std::size_t at = 0; (at = bytes.find(unsigned_bytes, at)) != std::string::npos;) bytes[at + 9] = 'I';
    write_bytes(file, bytes);
    return load_model(file.parent_path(), 0);
  };
  const std::vector<std::int64_t> codes = ids_of(draft.tensors.at(kUp + "weight"));
  const std::vector<float> scales = values_of(draft.tensors.at(kUp + "weight_scale"));
  std::vector<float> expected(codes.size());
  for (std::size_t i = 0; i < codes.size(); ++i) {
    expected[i] = static_cast<float>(static_cast<std::int8_t>(codes[i])) * scales[i / 96];
  }
  EXPECT_EQ(values_of(dequantized(tensors, load_signed("true").weights.routed.up).select(0, 1)), expected);
  EXPECT_TRUE(refused(
      {"asymmetric integers"}, [&] { load_signed("false"); }, kLacking));
}

TEST_F(QuantizedCheckpoint, ADenseSparsityConfigSaysNothing) {
  Draft draft(model_of("quant_ct_mxfp4"));
  configure(draft, R"("quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized",
                      "sparsity_config": {"format": "dense", "global_sparsity": 0.15, "targets": ["Linear"]})");
  EXPECT_TRUE(same_weights(load(draft), load("quant_ct_mxfp4")));
}

TEST_F(QuantizedCheckpoint, ModelOptMayHaveOnlyItsSideFile) {
  const std::string name = "quant_nvfp4_modelopt";
  Draft draft(model_of(name));
  const fs::path side_file = draft.erase("quantization_config").save() / "hf_quant_config.json";
  write_bytes(side_file, read_bytes(model_of(name) / "hf_quant_config.json"));
  EXPECT_TRUE(same_weights(load(draft), load(name)));
  write_bytes(side_file, R"({"quantization": {"quant_algo": "W4A8_AWQ"}})");
  EXPECT_TRUE(refused({"hf_quant_config.json", "quant_algo 'W4A8_AWQ'"}, loading(draft), kLacking));
}

TEST_F(QuantizedCheckpoint, VariantsInTheConfigAreRefusedByName) {
  const std::string gptq = R"("quant_method": "gptq", "group_size": 32, )";
  const std::string compressed = R"("quant_method": "compressed-tensors", )";
  const std::array<std::string, 3> variants[] = {
      {kSymmetric, R"("quant_method": "hqq")", "quant_method 'hqq'"},
      {kSymmetric, R"("quant_method": "auto-round")", "packing_format ''"},
      {kSymmetric, kAutoRound + R"("extra_config": {"x": {"data_type": "int_asym_dq"}})", "data_type 'int_asym_dq'"},
      {"quant_ct_mxfp4", R"("quant_method": "auto-round", "packing_format": "auto_round:mx_fp", "data_type": "mx_int")",
       "data_type 'mx_int'"},
      {"quant_ct_fp8_channel", R"("quant_method": "fp8", "weight_scale_semantics": "direct")", "'direct'"},
      {"quant_ct_fp8_channel", R"("quant_method": "fp8", "weight_scale_method": "row")", "no weight_scale_semantics"},
      {kSymmetric, gptq + R"("checkpoint_format": "marlin")", "checkpoint_format 'marlin'"},
      {kSymmetric, gptq + R"("format": "bitblas")", "format 'bitblas'"},
      {kSymmetric, gptq + R"("rotation": "hadamard")", "rotation 'hadamard'"},
      {kSymmetric, gptq + R"("pack_dtype": "int16")", "pack_dtype 'int16'"},
      {kSymmetric, gptq + R"("bits": 3)", "3 bits"},
      {kSymmetric, gptq + R"("dynamic": {"+:x": {"group_size": 33}})", "two of the config's schemes"},
      {kSymmetric, R"("quant_method": "gptq", "group_size": 33)", "groups of 33"},
      {"quant_awq4_g64", R"("quant_method": "awq", "version": "gemv")", "version 'gemv'"},
      {"quant_ct_mxfp4", compressed + R"("format": "marlin-24")", "format 'marlin-24'"},
      {"quant_ct_mxfp4", compressed + R"("transform_config": {"config_groups": 1})", "transform_config"},
      {"quant_ct_mxfp4", compressed + R"("sparsity_config": {"format": "sparse-24"})", "sparsity_config"},
      {"quant_fp8_block", R"("quant_method": "fp8", "fmt": "e5m2")", "fmt 'e5m2'"},
  };
  for (const auto& [name, members, part] : variants) {
    Draft draft(model_of(name));
    EXPECT_TRUE(refused({part, "not supported"}, loading(configure(draft, members)), kLacking));
  }
}

TEST_F(QuantizedCheckpoint, VariantsInTheTensorsAreRefusedByName) {
  const auto expect_refused = [](Draft& draft, const std::vector<std::string>& parts) {
    EXPECT_TRUE(refused(parts, loading(draft), kLacking));
  };
  expect_refused(Draft(model_of("quant_nvfp4_modelopt")).put(kUp + "pre_quant_scale", {128}), {"pre_quant_scale"});
  expect_refused(Draft(model_of(kSymmetric)).put(kUp + "bias", {96}), {"up_proj.bias"});
  expect_refused(Draft(model_of(kSymmetric)).drop(kUp).put(kUp + "weight", {96, 128}),
                 {"differ in format", "expert 1", "int4 in groups of 32", "plain"});
  expect_refused(Draft(model_of(kSymmetric)).put(kUp + "scales", {4, 96}), {"differ in format", "f32 scales"});
  expect_refused(Draft(model_of("quant_ct_fp8_channel")).put(kUp + "weight", {80, 96}, DType::kU8),
                 {"'U8' in place of F8_E4M3"});
  expect_refused(Draft(model_of("quant_mxfp4_gpt_oss")).rename("down_proj_blocks", "down_proj_weight_scale"),
                 {"experts stacked in one tensor"});
}

TEST_F(QuantizedCheckpoint, ABiasOfZerosIsNoBias) {
  Draft draft(model_of(kSymmetric));
  draft.tensors[kUp + "bias"] = tensors.filled(DType::kF16, {96}, 0);
  EXPECT_TRUE(same_weights(load(draft), load(kSymmetric)));
}

TEST_F(QuantizedCheckpoint, BrokenFilesAreRefused) {
  const auto expect_bad = [](Draft& draft, const std::vector<std::string>& parts) {
    EXPECT_TRUE(refused(parts, loading(draft)));
  };
  const std::string ordered = "quant_ct_int4_asym_act_order";
  expect_bad(Draft(model_of(kSymmetric)).drop(kUp + "qzeros"), {"up of expert 1", "lacks its qzeros"});
  expect_bad(Draft(model_of(kSymmetric)).put(kUp + "qweight", {15, 96}, DType::kI32), {"[15, 96]", "[16, 96]"});
  expect_bad(Draft(model_of(kSymmetric)).put(kUp + "scales", {3, 96}, DType::kF16), {"scales", "fits no group"});
  expect_bad(Draft(model_of(kSymmetric)).put(kUp + "g_idx", {128}, DType::kI32), {"g_idx", "names group -1"});
  expect_bad(Draft(model_of("quant_gptq4_act_order_asym")).drop("1.w2.g_idx"), {"lacks its g_idx"});
  expect_bad(Draft(model_of(ordered)).drop("weight_g_idx"), {"lacks its weight_g_idx"});
  expect_bad(Draft(model_of(ordered)).drop("weight_zero_point"), {"lacks its weight_zero_point"});
  expect_bad(Draft(model_of(ordered)).put(kUp + "weight_shape", {2}, DType::kI64), {"weight_shape", "[-1, -1]"});
  Draft blocks(model_of("quant_fp8_block"));
  expect_bad(configure(blocks, R"("quant_method": "fp8")"), {"weight_scale_inv", "fits no group or block size"});
  Draft zero(model_of("quant_nvfp4_modelopt"));
  fill(zero.tensors.at(kUp + "weight_scale_2"), 0);
  expect_bad(zero, {"weight_scale_2", "is 0"});
}

}  // namespace
}  // namespace moiety::test
