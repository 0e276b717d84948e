#include "formats/model/quantized/schemes.hpp"

#include <algorithm>
#include <charconv>

#include "formats/io/file.hpp"
#include "formats/io/limits.hpp"
#include "formats/io/settings.hpp"
#include "formats/model/names.hpp"
#include "formats/model/quantized/harmless_keys.hpp"

namespace moiety::formats {
namespace {

constexpr std::size_t kMaxSchemes = 64;

// Records the first refusal. It is thrown only when a quantised module is read, so plain MoE blocks still load.
void refuse(QuantizationSpec& spec, std::string_view key, std::string_view value) {
  if (spec.refusal.empty()) spec.refusal = text("{} {}", key, in_quotes(value));
}

void refuse_value(QuantizationSpec& spec, std::string_view key, const Json& value) {
  refuse(spec, key, string_of(value) != nullptr ? *string_of(value) : json_text(value));
}

// Refuses a value that is not `known`. Returns it in lower case, or empty if the key is absent.
std::string allow(QuantizationSpec& spec, const Settings& config, std::string_view key,
                  std::initializer_list<std::string_view> known) {
  std::string value = lower_case(config.string(key, ""));
  if (config.has(key) && std::ranges::count(known, value) == 0) refuse_value(spec, key, config[key]);
  return value;
}

void forbid(QuantizationSpec& spec, const Settings& config, std::string_view key) {
  if (is_set(config[key])) refuse_value(spec, key, config[key]);
}

// Refuses a key that is neither `known` nor harmless, since it may change what the tensors mean, as
// weight_scale_semantics does. A key that is null, false or empty asks for nothing, and is let through.
void know_only(QuantizationSpec& spec, const Json& config, std::initializer_list<std::string_view> known) {
  for (const auto& [key, value] : members_of(config)) {
    const bool is_on = is_set(value) || number_of(value);
    if (!is_on || std::ranges::count(known, key) > 0 || is_harmless_key(key)) continue;
    refuse_value(spec, text("the unknown key {}:", in_quotes(key)), value);
  }
}

void add(QuantizationSpec& spec, const Scheme& scheme) {
  if (std::ranges::count(spec.schemes, scheme) > 0) return;
  if (spec.schemes.size() == kMaxSchemes) unsupported(spec.file, "it has over {} quantisation schemes", kMaxSchemes);
  spec.schemes.push_back(scheme);
}

std::int64_t group_size_in(const Settings& config, std::int64_t fallback) {
  return std::max<std::int64_t>(config.integer("group_size", -1, kMaxSize, fallback), 0);
}

void read_block(const Settings& config, std::string_view key, Scheme& scheme) {
  if (!config.has(key)) return;
  const std::vector<std::int64_t> sizes = config.integers(key);
  if (sizes.size() != 2 || std::min(sizes[0], sizes[1]) < 1 || std::max(sizes[0], sizes[1]) > kMaxSize) {
    config.reject(key, "two positive sizes");
  }
  scheme.block_rows = sizes[0];
  scheme.group_size = sizes[1];
}

// Whether GPTQModel 0.9.0 or later wrote the checkpoint. meta.quantizer has entries such as "gptqmodel:1.4.0".
bool is_by_gptqmodel(const Json& quantizer) {
  if (std::ranges::any_of(items_of(quantizer), [](const Json* item) { return is_by_gptqmodel(*item); })) return true;
  constexpr std::string_view kPrefix = "gptqmodel:";
  const auto* entry = string_of(quantizer);
  if (entry == nullptr || !entry->starts_with(kPrefix)) return false;
  const char* end = entry->data() + entry->size();
  int major = 0;
  int minor = 0;
  const char* dot = std::from_chars(entry->data() + kPrefix.size(), end, major).ptr;
  if (dot != end) std::from_chars(dot + 1, end, minor);
  return major > 0 || minor >= 9;
}

void read_gptq(QuantizationSpec& spec, const Json& object) {
  const Settings config(object, spec.file);
  const std::string layout = allow(spec, config, "checkpoint_format", {"gptq", "gptq_v2"});
  const std::string repeated = allow(spec, config, "format", {"gptq", "gptq_v2"});
  if (!layout.empty() && !repeated.empty() && layout != repeated)
    refuse(spec, "checkpoint_format beside format", repeated);
  allow(spec, config, "pack_dtype", {"int32", "torch.int32"});
  forbid(spec, config, "is_marlin_format");
  forbid(spec, config, "rotation");
  know_only(spec, object,
            {"bits", "group_size", "desc_act", "sym", "checkpoint_format", "format", "pack_dtype", "dynamic", "meta"});
  if (layout != "gptq_v2" && repeated != "gptq_v2") {
    spec.zero_rule =
        is_by_gptqmodel(config.section("meta")["quantizer"]) ? ZeroRule::kWordLessOnes : ZeroRule::kFieldsLessOne;
  }
  const auto scheme_in = [](const Settings& rule, const Scheme& base) {
    return Scheme{.bits = static_cast<int>(rule.integer("bits", 1, 32, base.bits)),
                  .group_size = group_size_in(rule, base.group_size),
                  .needs_order = rule.flag("desc_act", base.needs_order)};
  };
  const Scheme base = scheme_in(config, {.bits = 4, .group_size = 128});
  add(spec, base);
  for (const auto& [pattern, rule] : members_of(config["dynamic"])) {
    know_only(spec, rule, {"bits", "group_size", "desc_act", "sym"});
    add(spec, scheme_in({rule, spec.file}, base));
  }
}

void read_awq(QuantizationSpec& spec, const Json& object) {
  const Settings config(object, spec.file);
  for (const std::string_view key : {"version", "format", "checkpoint_format"}) allow(spec, config, key, {"gemm"});
  allow(spec, config, "backend", {"autoawq", "auto", "auto_trainable", "gemm"});
  if (config.integer("bits", 1, 32, 4) != 4) refuse_value(spec, "bits", config["bits"]);
  allow(spec, config, "pack_dtype", {"int32", "torch.int32"});
  // AWQ stores no order of inputs, so a desc_act that shares its config class with GPTQ says nothing. Nor does
  // zero_point: symmetric files store their zero points too.
  know_only(spec, object,
            {"bits", "w_bit", "group_size", "q_group_size", "zero_point", "sym", "desc_act", "version", "format",
             "checkpoint_format", "pack_dtype", "meta", "dynamic"});
  const std::int64_t group_size = group_size_in(config, 128);
  add(spec, {.bits = 4, .group_size = group_size});
  for (const auto& [pattern, value] : members_of(config["dynamic"])) {
    const Settings rule(value, spec.file);
    know_only(spec, value, {"bits", "group_size", "desc_act", "sym"});
    if (rule.integer("bits", 1, 32, 4) != 4) refuse_value(spec, "bits", rule["bits"]);
    add(spec, {.bits = 4, .group_size = group_size_in(rule, group_size)});
  }
}

void read_compressed_tensors(QuantizationSpec& spec, const Json& object) {
  const Settings config(object, spec.file);
  const auto allow_format = [&](const Settings& owner) {
    allow(spec, owner, "format",
          {"pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized",
           "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"});
  };
  allow_format(config);
  forbid(spec, config, "transform_config");
  // A sparsity_config of the format "dense" only reports how many weights happen to be zero.
  if (json_text(config.section("sparsity_config")["format"]) != "\"dense\"") forbid(spec, config, "sparsity_config");
  know_only(spec, object, {"format", "config_groups", "sparsity_config", "version"});
  for (const auto& [name, group] : members_of(config["config_groups"])) {
    const Json& rule = member(group, "weights");
    if (!is_set(rule)) continue;
    const Settings weights(rule, spec.file);
    know_only(spec, group, {"weights", "format"});
    know_only(spec, rule,
              {"num_bits", "type", "symmetric", "strategy", "group_size", "block_structure", "actorder", "dynamic",
               "zp_dtype"});
    allow(spec, weights, "type", {"int", "float"});
    allow(spec, weights, "strategy", {"tensor", "channel", "group", "block", "tensor_group"});
    allow_format({group, spec.file});
    const std::string order = json_text(weights["actorder"]);
    Scheme scheme{.bits = static_cast<int>(weights.integer("num_bits", 1, 32, 8)),
                  .group_size = group_size_in(weights, 0),
                  .needs_zeros = !weights.flag("symmetric", true),
                  .needs_order = order == "\"group\"" || order == "\"dynamic\"" || order == "true"};
    read_block(weights, "block_structure", scheme);
    add(spec, scheme);
  }
}

void read_fp8(QuantizationSpec& spec, const Json& object) {
  const Settings config(object, spec.file);
  // GPTQModel's scales have the usual name, and divide.
  spec.scales_divide = allow(spec, config, "weight_scale_semantics", {"inverse"}) == "inverse";
  if (config.has("weight_scale_method") && !spec.scales_divide) {
    refuse(spec, "no weight_scale_semantics beside weight_scale_method", json_text(config["weight_scale_method"]));
  }
  allow(spec, config, "scale_fmt", {"float", "ue8m0"});
  allow(spec, config, "expert_dtype", {"fp8", "fp4"});
  allow(spec, config, "pack_dtype", {"int32", "torch.int32"});
  know_only(
      spec, object,
      {"fmt", "format", "checkpoint_format", "weight_block_size", "weight_scale_method", "weight_scale_semantics",
       "scale_fmt", "expert_dtype", "weight_per_tensor", "bits", "group_size", "sym", "pack_dtype", "dynamic", "meta"});
  const auto add_rule = [&](const Settings& rule) {
    for (const std::string_view key : {"fmt", "format", "checkpoint_format"}) {
      allow(spec, rule, key, {"e4m3", "float8_e4m3fn"});
    }
    allow(spec, rule, "weight_scale_method", {"tensor", "row", "block"});
    Scheme scheme{.bits = 8};
    read_block(rule, "weight_block_size", scheme);
    add(spec, scheme);
  };
  add_rule(config);
  for (const auto& [pattern, value] : members_of(config["dynamic"])) {
    const Settings rule(value, spec.file);
    know_only(spec, value,
              {"format", "weight_block_size", "weight_scale_method", "weight_scale_semantics", "bits", "group_size"});
    allow(spec, rule, "weight_scale_semantics", {spec.scales_divide ? "inverse" : ""});
    add_rule(rule);
  }
}

// AutoRound's own format has the tensors of another quantiser's, which its packing_format names.
struct AutoRoundPacking {
  std::string_view name;
  std::string_view layout;
  ZeroRule zero_rule = ZeroRule::kAsTheyAre;
};

constexpr std::string_view kCompressed = "compressed-tensors";
constexpr AutoRoundPacking kAutoRoundPackings[] = {
    {"auto_round", "gptq"},
    {"auto_round:gptqmodel", "gptq"},
    {"auto_round:auto_gptq", "gptq", ZeroRule::kFieldsLessOne},
    {"auto_round:gptq", "gptq", ZeroRule::kFieldsLessOne},
    {"auto_round:gptq:exllamav2", "gptq", ZeroRule::kFieldsLessOne},
    {"auto_round:auto_awq", "awq"},
    {"auto_round:awq", "awq"},
    {"auto_round:llm_compressor", kCompressed},
    {"auto_round:mx_fp", kCompressed},
    {"auto_round:mx_fp_rceil", kCompressed},
    {"auto_round:nv_fp", kCompressed},
    {"auto_round:fp8", kCompressed},
    {"auto_round:fp8_static", kCompressed},
};

void read_auto_round(QuantizationSpec& spec, const Json& object) {
  const Settings config(object, spec.file);
  // Early versions gave it as the backend, and FP8 weights may have only their fmt.
  const std::string name = config.string(config.has("packing_format") ? "packing_format" : "backend",
                                         config.has("fmt") ? "auto_round:fp8" : "");
  const auto* packing = std::ranges::find(kAutoRoundPackings, name, &AutoRoundPacking::name);
  if (packing == std::end(kAutoRoundPackings)) return refuse(spec, "packing_format", name);
  spec.layout = packing->layout;
  spec.zero_rule = packing->zero_rule;
  know_only(spec, object, {"bits", "group_size", "sym", "packing_format", "extra_config", "fmt", "weight_block_size"});
  allow(spec, config, "fmt", {"e4m3"});
  const auto scheme_in = [&](const Settings& rule, Scheme scheme) {
    scheme.bits = static_cast<int>(rule.integer("bits", 1, 32, scheme.bits));
    if (scheme.bits >= 16) return scheme;  // a module that stays plain
    // Other types, such as mx_int, have tensors of the same names and shapes.
    if (spec.layout == kCompressed) {
      allow(spec, rule, "data_type", {"fp", "fp8", "mx_fp", "mx_fp4", "mx_fp8", "mx_fp_rceil", "nv_fp", "nv_fp4"});
    } else {
      allow(spec, rule, "data_type", {"int"});
    }
    if (items_of(rule["group_size"]).empty()) {
      scheme.group_size = group_size_in(rule, scheme.group_size);
    } else {
      read_block(rule, "group_size", scheme);
    }
    add(spec, scheme);
    return scheme;
  };
  const Scheme base = scheme_in(config, {.bits = 4, .group_size = 128});
  for (const auto& [module, rule] : members_of(config["extra_config"])) {
    know_only(spec, rule, {"bits", "group_size", "sym"});
    scheme_in({rule, spec.file}, base);
  }
}

void read_modelopt(QuantizationSpec& spec, const Json& object) {
  const Settings config(object, spec.file);
  allow(spec, config, "quant_algo", {"nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision"});
  // The tensors tell each module's format, and the last two keys only repeat that.
  know_only(spec, object, {"quant_algo", "group_size", "config_groups", "quantized_layers"});
}

struct Method {
  std::string_view name;
  void (*read)(QuantizationSpec&, const Json&);
};

constexpr Method kMethods[] = {
    {"gptq", read_gptq},
    {"awq", read_awq},
    {"auto-round", read_auto_round},
    {"intel/auto-round", read_auto_round},
    {kCompressed, read_compressed_tensors},
    {"fp8", read_fp8},
    {"modelopt", read_modelopt},
    {"mxfp4", [](QuantizationSpec& spec, const Json& config) { know_only(spec, config, {}); }},
};

// Some writers leave quant_method out.
std::string method_of(const Settings& config) {
  const bool by_bitsandbytes = config.has("load_in_4bit") || config.has("load_in_8bit");
  return config.string("quant_method", config.has("quant_algo") ? "modelopt"
                                       : by_bitsandbytes        ? "bitsandbytes"
                                                                : "unknown");
}

}  // namespace

void QuantizationSpec::check_readable(std::string_view tensor) const {
  if (refusal.empty()) return;
  unsupported(file, "quantised weights with {} are not supported: tensor {}{}{}", refusal, in_quotes(tensor),
              advice.empty() ? "" : ". ", advice);
}

void refuse_gguf(const Folder& folder) {
  if (folder.has("model.safetensors") || folder.has("model.safetensors.index.json")) return;
  for (const std::string& name : folder.names()) {
    if (name.ends_with(".gguf")) unsupported(folder / name, "GGUF files are not supported. {}", kOtherBuilds);
  }
}

QuantizationSpec read_quantization(const Json& config, Folder& folder) {
  QuantizationSpec spec{.file = folder / "config.json"};
  if (!is_set(config)) {
    constexpr std::string_view kSideFile = "hf_quant_config.json";
    if (!folder.has(kSideFile)) return spec;
    spec = {.method = "modelopt", .layout = "modelopt", .file = folder / kSideFile};
    const std::shared_ptr<const Json> root = read_json(folder.open(kSideFile));
    const Json& nested = member(*root, "quantization");
    if (is_set(nested)) know_only(spec, *root, {"quantization"});
    read_modelopt(spec, is_set(nested) ? nested : *root);
    return spec;
  }
  spec.layout = spec.method = method_of({config, spec.file});
  if (const auto* method = std::ranges::find(kMethods, spec.method, &Method::name); method != std::end(kMethods)) {
    method->read(spec, config);
  } else {
    refuse(spec, "quant_method", spec.method);
    spec.advice = kOtherBuilds;
  }
  return spec;
}

}  // namespace moiety::formats
