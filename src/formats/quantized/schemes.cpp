#include "formats/quantized/schemes.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

#include "formats/file.hpp"
#include "formats/limits.hpp"
#include "formats/settings.hpp"

namespace moiety::formats {
namespace {

constexpr std::size_t kMaxSchemes = 64;

void refuse(QuantizationSpec& spec, std::string_view key, const Json& value) {
  const auto* string = value.as<std::string>();
  if (spec.refusal.empty()) spec.refusal = text("{} {}", key, in_quotes(string != nullptr ? *string : value.dump()));
}

// Returns the value in lower case, or nothing if the key is absent.
std::string allow(QuantizationSpec& spec, const Settings& config, std::string_view key,
                  std::initializer_list<std::string_view> known) {
  std::string value = config.string(key, "");
  for (char& letter : value) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  if (config.has(key) && std::ranges::count(known, value) == 0) refuse(spec, key, config[key]);
  return value;
}

void forbid(QuantizationSpec& spec, const Settings& config, std::string_view key) {
  if (config[key].is_set()) refuse(spec, key, config[key]);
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

// From 0.9.0 on. The entries read "gptqmodel:1.4.0".
bool is_by_gptqmodel(const Json& quantizer) {
  if (const auto* entries = quantizer.as<Json::Array>()) return std::ranges::any_of(*entries, is_by_gptqmodel);
  constexpr std::string_view kPrefix = "gptqmodel:";
  const auto* entry = quantizer.as<std::string>();
  if (entry == nullptr || !entry->starts_with(kPrefix)) return false;
  const char* end = entry->data() + entry->size();
  int major = 0;
  int minor = 0;
  const char* dot = std::from_chars(entry->data() + kPrefix.size(), end, major).ptr;
  if (dot != end) std::from_chars(dot + 1, end, minor);
  return major > 0 || minor >= 9;
}

void read_gptq(QuantizationSpec& spec, const Settings& config) {
  const std::string layout = allow(spec, config, "checkpoint_format", {"gptq", "gptq_v2"});
  const std::string repeated = allow(spec, config, "format", {"gptq", "gptq_v2"});
  if (!layout.empty() && !repeated.empty() && layout != repeated)
    refuse(spec, "checkpoint_format beside format", repeated);
  allow(spec, config, "pack_dtype", {"int32", "torch.int32"});
  forbid(spec, config, "is_marlin_format");
  forbid(spec, config, "rotation");
  if (layout != "gptq_v2" && repeated != "gptq_v2") {
    spec.zero_rule = is_by_gptqmodel(config["meta"]["quantizer"]) ? ZeroRule::kWordLessOnes : ZeroRule::kFieldsLessOne;
  }
  const auto scheme_in = [](const Settings& rule, const Scheme& base) {
    return Scheme{.bits = static_cast<int>(rule.integer("bits", 1, 32, base.bits)),
                  .group_size = group_size_in(rule, base.group_size),
                  .needs_order = rule.flag("desc_act", base.needs_order)};
  };
  const Scheme base = scheme_in(config, {.bits = 4, .group_size = 128});
  add(spec, base);
  if (const auto* overrides = config["dynamic"].as<Json::Object>()) {
    for (const auto& [pattern, rule] : *overrides) add(spec, scheme_in({rule, spec.file}, base));
  }
}

void read_awq(QuantizationSpec& spec, const Settings& config) {
  for (const std::string_view key : {"version", "format", "checkpoint_format"}) allow(spec, config, key, {"gemm"});
  allow(spec, config, "backend", {"autoawq", "auto", "auto_trainable", "gemm"});
  if (!config.flag("zero_point", true)) refuse(spec, "zero_point", false);
  if (config.integer("bits", 1, 32, 4) != 4) refuse(spec, "bits", config["bits"]);
  add(spec, {.bits = 4, .group_size = group_size_in(config, 128)});
}

void read_compressed_tensors(QuantizationSpec& spec, const Settings& config) {
  allow(spec, config, "format",
        {"pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "nvfp4-pack-quantized",
         "mxfp4-pack-quantized", "mixed-precision"});
  forbid(spec, config, "transform_config");
  // A dense one only reports how many weights happen to be zero.
  if (config["sparsity_config"]["format"].dump() != "\"dense\"") forbid(spec, config, "sparsity_config");
  const auto* groups = config["config_groups"].as<Json::Object>();
  if (groups == nullptr) return;
  for (const auto& [name, group] : *groups) {
    if (!group["weights"].is_set()) continue;
    const Settings weights(group["weights"], spec.file);
    const std::string order = weights["actorder"].dump();
    Scheme scheme{.bits = static_cast<int>(weights.integer("num_bits", 1, 32, 8)),
                  .group_size = group_size_in(weights, 0),
                  .needs_zeros = !weights.flag("symmetric", true),
                  .needs_order = order == "\"group\"" || order == "\"dynamic\"" || order == "true"};
    read_block(weights, "block_structure", scheme);
    add(spec, scheme);
  }
}

void read_fp8(QuantizationSpec& spec, const Settings& config) {
  allow(spec, config, "fmt", {"e4m3", "float8_e4m3fn"});
  Scheme scheme{.bits = 8};
  read_block(config, "weight_block_size", scheme);
  add(spec, scheme);
}

void read_modelopt(QuantizationSpec& spec, const Settings& config) {
  allow(spec, config, "quant_algo", {"nvfp4", "w4a16_nvfp4", "fp8", "fp8_per_channel_per_token", "mixed_precision"});
}

}  // namespace

QuantizationSpec read_quantization(const Json& config, const std::filesystem::path& file) {
  QuantizationSpec spec{.file = file};
  if (!config.is_set()) {
    const std::filesystem::path side_file = file.parent_path() / "hf_quant_config.json";
    if (!is_present(side_file)) return spec;
    spec = {.method = "modelopt", .file = side_file};
    read_modelopt(spec, {read_json(side_file)["quantization"], spec.file});
    return spec;
  }
  const Settings settings(config, spec.file);
  spec.method = settings.string("quant_method", settings.has("quant_algo") ? "modelopt" : "unknown");
  if (spec.method == "gptq") {
    read_gptq(spec, settings);
  } else if (spec.method == "awq") {
    read_awq(spec, settings);
  } else if (spec.method == "compressed-tensors") {
    read_compressed_tensors(spec, settings);
  } else if (spec.method == "fp8") {
    read_fp8(spec, settings);
  } else if (spec.method == "modelopt") {
    read_modelopt(spec, settings);
  } else if (spec.method != "mxfp4") {
    refuse(spec, "quant_method", spec.method);
  }
  return spec;
}

}  // namespace moiety::formats
