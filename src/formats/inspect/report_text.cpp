#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/text.hpp"
#include "formats/inspect/report.hpp"
#include "formats/model/model_spec.hpp"

namespace moiety::formats {
namespace {

using Lines = std::vector<std::string>;

std::string word(const Json& value) {
  if (const auto* string = string_of(value)) return printable(*string);
  if (value.is_number_float()) return text("{:g}", value.get<double>());
  return value.is_null() ? "unknown" : json_text(value);
}

// "4", or "1 to 5"
std::string span_text(const Json& sorted) {
  return word(sorted.front()) + (sorted.size() > 1 ? " to " + word(sorted.back()) : "");
}

std::string layers_text(const Json& layers) {
  return layers.empty() ? "none" : ranges_text(layers.get<std::vector<int>>());
}

std::string bytes_text(const Json& count) {
  double value = count.get<double>();
  if (value < 1000) return text("{} B", value);
  const char* unit = " kMGTPE";
  for (; value >= 999.95; value /= 1000) ++unit;
  return text("{:.1f} {}B", value, *unit);
}

Lines words(const Json& array) {
  Lines lines;
  for (const Json& item : array) lines.push_back(word(item));
  return lines;
}

// The JSON keeps them all.
Lines first_few(Lines lines) {
  constexpr std::size_t kShown = 3;
  if (lines.size() <= kShown + 1) return lines;
  lines[kShown] = text("and {} more", lines.size() - kShown);
  lines.resize(kShown + 1);
  return lines;
}

Lines refusals(const Json& report) {
  Lines lines;
  for (const Json& refusal : report["refused"]) {
    lines.push_back((refusal["layer"].is_null() ? "every layer" : "layer " + word(refusal["layer"])) + ": " +
                    word(refusal["reason"]));
  }
  return first_few(lines);
}

std::string row(std::string_view label, const Lines& lines) {
  std::string result;
  for (const std::string& line : lines) result += text("{:<16}{}\n", result.empty() ? label : "", line);
  return result;
}

std::string row_if_set(std::string_view label, const Json& value) {
  return is_set(value) ? row(label, {word(value)}) : "";
}

std::string routing_text(const Json& routing) {
  std::string result = word(routing["scoring"]);
  if (integer_of(routing["groups"]) > 1) {
    result += text(", within {} of {} groups", word(routing["top_groups"]), word(routing["groups"]));
  }
  if (is_set(routing["renormalize"])) result += ", renormalised";
  if (number_of(routing["scaling_factor"]) != 1) result += ", scaled by " + word(routing["scaling_factor"]);
  return result + (is_set(routing["weight_on_input"]) ? ", applied to the input" : "");
}

std::string model_text(const Json& report) {
  const auto at = [&](std::string_view key) { return word(member(report, key)); };
  const bool all_load = report["loadable_layers"].size() == report["moe_layers"].size();
  return row("model", {at("folder")}) + row("family", {at("family")}) +
         row("MoE layers", {text("{} (of {} layers)", layers_text(report["moe_layers"]), at("layers"))}) +
         row("hidden size", {at("hidden_size")}) +
         row("experts", {text("{} of width {}, {} for each token", at("experts"), at("expert_width"), at("top_k"))}) +
         row_if_set("shared width", report["shared_width"]) + row_if_set("latent size", report["latent_size"]) +
         row("activation", {at("activation") + (is_set(report["gated"]) ? ", gated" : ", not gated")}) +
         row("routing", {routing_text(report["routing"])}) + row("format", {at("format")}) +
         (at("weights") == at("format") ? "" : row_if_set("weights", report["weights"])) +
         row("bytes", {text("{} for one MoE layer, {} for all, {} for the model", bytes_text(report["layer_bytes"]),
                            bytes_text(report["moe_bytes"]), bytes_text(report["bytes"]))}) +
         (all_load ? "" : row("loadable layers", {layers_text(report["loadable_layers"])})) +
         row("missing files", first_few(words(report["missing_files"]))) + row("refused", refusals(report));
}

std::string target_text(const Json& target) {
  std::string result = text("  {:<19} rank {}, scale {}", word(target["target"]), span_text(target["ranks"]),
                            span_text(target["scales"]));
  for (const std::string& dtype : words(target["dtypes"])) result += ", " + dtype;
  if (word(target["layout"]) == "plain") return result;
  result += text(", {} over {} experts", word(target["layout"]), word(target["experts"]));
  for (const std::string_view key : {"orientation", "columns"}) {
    if (is_set(member(target, key))) result += ", " + word(member(target, key));
  }
  return result;
}

std::string adapter_text(const Json& report) {
  Lines applied;
  for (const Json& group : report["applied"]) {
    applied.push_back((group["layers"].size() > 1 ? "layers " : "layer ") + layers_text(group["layers"]));
    for (const Json& target : group["targets"]) applied.push_back(target_text(target));
  }
  Lines outside;
  for (const Json& module : report["outside"]) {
    outside.push_back(text("{} ({})", word(module["module"]), bytes_text(module["bytes"])));
  }
  return row("adapter", {word(report["folder"])}) + row_if_set("checked against", report["model"]) +
         row_if_set("base model", report["base_model"]) + row_if_set("PEFT version", report["peft_version"]) +
         row("bytes",
             {text("{} in MoE layers, {} in all", bytes_text(report["moe_bytes"]), bytes_text(report["bytes"]))}) +
         row("applied", applied.empty() ? Lines{"nothing"} : applied) + row("refused", refusals(report)) +
         row("notes", words(report["notes"])) + row("outside MoE", outside);
}

}  // namespace

Report printed(const Json& report) {
  return {json_text(report, 2) + "\n", word(report["kind"]) == "model" ? model_text(report) : adapter_text(report)};
}

}  // namespace moiety::formats
