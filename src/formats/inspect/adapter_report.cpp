#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "formats/inspect/report.hpp"
#include "formats/peft/adapter_notes.hpp"
#include "formats/peft/dense_adapter.hpp"
#include "formats/peft/fused_layout.hpp"

namespace moiety::formats {
namespace {

std::size_t bytes_of(const StoredAdapter::Tensors& tensors) {
  std::size_t bytes = 0;
  for (const AdapterTensor* tensor : tensors) bytes += tensor->bytes;
  return bytes;
}

bool is_shared(const AdapterTensor& factor) { return factor.shape.size() == 3 && factor.shape[0] == 1; }

std::string_view layout_of(const Update& update) {
  if (update.fused) return "fused";
  if (!update.module.is_routed()) return "plain";
  if (is_shared(*update.a) || is_shared(*update.b)) return "shared_outer";
  return update.module.expert == kAllExperts ? "stacked" : "per_expert";
}

std::int64_t experts_in(const Update& update) {
  if (update.fused) return update.a->shape[0] / update.rank;
  return update.module.is_stack() ? std::max(update.a->shape[0], update.b->shape[0]) : 1;
}

class AdapterSurvey {
 public:
  AdapterSurvey(StoredAdapter& stored, const Findings& findings) : stored_(stored), model_(stored.model()) {
    if (!attempt({}, [&] {
          stored.check_whole();
          note_doubts(stored, notes_);
        }))
      return;
    for (const auto& block : stored.blocks()) attempt(block.first, [&] { add_layer(block.first); });
    if (model_ != nullptr && attempt({}, [&] { check_dense(stored); }) && findings.refusal) {
      refused_.emplace_back(Json{{"layer", nullptr}, {"reason", *findings.refusal}});
    }
    const std::string origin = printable(text("{}: ", stored.folder().path().string()));
    for (const std::string& note : findings.notes)
      notes_.insert(note.substr(note.starts_with(origin) ? origin.size() : 0));
  }

  Json::array_t applied() const {
    Json::array_t groups;
    for (const Group& group : groups_) {
      groups.emplace_back(Json{{"layers", group.layers}, {"targets", group.targets}});
    }
    return groups;
  }
  const Json::array_t& refused() const { return refused_; }
  const Notes& notes() const { return notes_; }

 private:
  // Layers that are adapted alike.
  struct Group {
    Json targets;
    std::vector<int> layers;
  };

  struct Summary {
    Json packing = Json::object();
    std::int64_t experts = 0;
    std::set<std::int64_t> ranks;
    std::set<double> scales;
    std::set<std::string_view> dtypes;
  };

  template <class Step>
  bool attempt(const Json& layer, Step step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      refused_.emplace_back(Json{{"layer", layer}, {"reason", error.what()}});
      return false;
    }
  }

  void add_layer(int layer) {
    const std::vector<Update> updates = stored_.updates(layer, notes_);
    check_values(stored_.blocks().at(layer), DType::kF32);
    const Json targets = summarise(updates);
    auto group = std::ranges::find(groups_, targets, &Group::targets);
    if (group == groups_.end()) group = groups_.insert(group, {targets});
    group->layers.push_back(layer);
  }

  Json packing_of(const Update& update, std::span<const Update> updates) {
    const std::optional<bool> grouped = is_grouped(update, stored_.config(), model_);
    Json orientation;
    if (model_ != nullptr) {
      orientation = fused_layout(update, updates, stored_.config(), *model_, notes_).swapped ? "swapped" : "standard";
    } else if (!grouped || std::ranges::all_of(updates, [](const Update& it) { return !it.fused || is_square(it); })) {
      notes_.insert("its files may not tell the layout of its fused factors; give a model to find out");
    }
    return {{"orientation", orientation},
            {"columns", !grouped   ? Json()
                        : *grouped ? "grouped_by_expert"
                                   : "rank_major"}};
  }

  Json::array_t summarise(std::span<const Update> updates) {
    std::map<std::pair<Module, std::string_view>, Summary> summaries;
    for (const Update& update : updates) {
      Summary& summary = summaries[{{update.module.target, update.module.with_up}, layout_of(update)}];
      summary.experts += experts_in(update);
      summary.ranks.insert(update.rank);
      summary.scales.insert(update.scale);
      summary.dtypes.insert({name_of(update.a->view().dtype), name_of(update.b->view().dtype)});
      if (update.fused) summary.packing = packing_of(update, updates);
    }
    Json::array_t targets;
    for (const auto& [key, summary] : summaries) {
      Json target{{"target", describe(key.first)}, {"layout", key.second},     {"experts", summary.experts},
                  {"ranks", summary.ranks},        {"scales", summary.scales}, {"dtypes", summary.dtypes}};
      target.update(summary.packing);
      targets.emplace_back(std::move(target));
    }
    return targets;
  }

  StoredAdapter& stored_;
  const ModelSpec* model_;
  std::vector<Group> groups_;
  Json::array_t refused_;
  Notes notes_;
};

Json::array_t outside_report(const StoredAdapter::Tensors& tensors) {
  std::map<std::string, StoredAdapter::Tensors> modules;
  for (const AdapterTensor* tensor : tensors) {
    const std::string_view name = peft_name(tensor->key);
    modules[without_numbers(name.substr(0, name.find(".lora_")))].push_back(tensor);
  }
  Json::array_t report;
  for (const auto& [module, own] : modules) {
    report.emplace_back(Json{{"module", module}, {"tensors", own.size()}, {"bytes", bytes_of(own)}});
  }
  return report;
}

}  // namespace

Report adapter_report(const std::filesystem::path& folder, const std::optional<ModelSpec>& model,
                      const AdapterLayout& layout, const Findings& findings) {
  StoredAdapter stored(folder, model, layout);
  const AdapterSurvey survey(stored, findings);
  stored.folder().check_unchanged();
  const Settings& settings = stored.config().settings();
  const auto string_at = [&](std::string_view key) {
    return settings[key].is_string() && is_set(settings[key]) ? settings[key] : Json();
  };
  const std::string* base = stored.config().base_model();
  std::size_t moe_bytes = 0;
  for (const auto& [layer, tensors] : stored.blocks()) moe_bytes += bytes_of(tensors);
  return printed({
      {"kind", "adapter"},
      {"folder", folder.string()},
      {"model", model ? Json(model->file.parent_path().string()) : Json()},
      {"base_model", base != nullptr && !base->empty() ? Json(*base) : Json()},
      {"peft_version", string_at("peft_version")},
      {"bytes", moe_bytes + bytes_of(stored.outside())},
      {"moe_bytes", moe_bytes},
      {"applied", survey.applied()},
      {"refused", survey.refused()},
      {"notes", survey.notes()},
      {"outside", outside_report(stored.outside())},
  });
}

}  // namespace moiety::formats
