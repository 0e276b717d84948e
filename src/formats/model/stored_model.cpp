#include "formats/model/stored_model.hpp"

#include <algorithm>
#include <utility>

#include "formats/io/limits.hpp"

namespace moiety::formats {
namespace {

// The family holds views of the description's names.
struct Described {
  detail::ExpertsDescription description;
  Family family;
};

FamilyFused fused_of(const detail::ExpertsDescription& description) {
  const Parameter parameter = description.transposed ? Parameter::kInOutFlagged : Parameter::kOutIn;
  return {.axes = !description.stored_transposed   ? Axes::kByShape
                  : *description.stored_transposed ? Axes::kInOut
                                                   : Axes::kOutIn,
          .interleaved = description.interleaved,
          .reordered = description.reordered,
          .in_transformers4 = description.transposed ? Parameter::kInOut : parameter,
          .in_transformers5 = parameter,
          .unsloth_groups = true};  // it may have, so its mark asks for the option
}

void check_size(const std::filesystem::path& file, std::string_view what, std::int64_t size, std::int64_t most) {
  if (size < 1 || size > most) unsupported(file, "the model's {} is {}, and must be from 1 to {}", what, size, most);
}

}  // namespace

StoredModel::StoredModel(const std::filesystem::path& folder) : folder_(folder), config_(read_model_config(folder_)) {}

void StoredModel::describe(detail::ExpertsDescription description) {
  ModelSpec model = read_common_spec(folder_, *config_);
  check_size(model.file, "number of layers", description.layers, kMaxLayers);
  check_size(model.file, "number of experts", description.experts, kMaxExperts);
  check_size(model.file, "hidden size", description.hidden, kMaxSize);
  check_size(model.file, "width of an expert", description.width, kMaxSize);
  blocks_.emplace();
  described_ = std::exchange(description.tensors, {});
  const auto described = std::make_shared<Described>(Described{description});
  const std::string_view in_layer = std::string_view(described->description.path).substr(description.path.find('*'));
  // A family whose blocks could be loaded whole must read an adapter alike in both ways.
  const Family* whole = row() != nullptr && row()->stands_for != StandsFor::kNothing ? row() : nullptr;
  described->family = {.name = described->description.family,
                       .block = in_layer == "*.experts" ? "" : in_layer.substr(2, in_layer.find('.', 2) - 2),
                       .modules = ExpertModules::kAlwaysStacked,
                       .fused = whole != nullptr ? whole->fused : fused_of(description),
                       .gated = description.gated,
                       .biases = description.biases};
  model.family = &described->family;
  model.description = {described, &described->description};
  model.layers = description.layers;
  model.experts = description.experts;
  model.hidden = description.hidden;
  model.width = description.width;

  for (const auto& [layer, roles] : described_) {
    model.moe_layers.push_back(layer);
    for (const auto& [name, role] : roles) {
      const auto listed = tensors().index().find(name);
      if (listed == tensors().index().end()) bad_file(tensors().file(), "has no tensor {}", in_quotes(name));
      ever_described_.insert(listed->first);
      (*blocks_)[layer].push_back({name, role});
    }
  }
  spec_ = std::move(model);
}

const ModelSpec& StoredModel::spec() {
  if (!spec_) spec_ = read_model_spec(folder_, *config_);
  return *spec_;
}

TensorFolder& StoredModel::tensors() { return tensors_ ? *tensors_ : tensors_.emplace(folder_, kModelStem); }

std::span<const BlockTensor> StoredModel::block(int layer) {
  if (!blocks_) sort_into_blocks();
  return (*blocks_)[layer];
}

bool StoredModel::is_in_block(std::string_view name) {
  if (spec().description) return ever_described_.contains(name);
  const std::optional<LayerName> place = in_decoder(name);
  return place && spec().holds(*place);
}

void StoredModel::sort_into_blocks() {
  const ModelSpec& model = spec();
  const Family& family = *model.family;
  std::map<int, std::vector<BlockTensor>> blocks;
  for (const auto& [name, shard] : tensors().index()) {
    const std::optional<LayerName> place = in_decoder(name);
    if (!place || !model.is_moe(place->layer)) continue;
    if (model.holds(*place)) {
      const auto* synonym = std::ranges::find(family.tensors, place->rest, &Synonym::own);
      blocks[place->layer].push_back({name, synonym != family.tensors.end() ? synonym->usual : place->rest});
    } else if (!family.router.input_norm.empty() && place->block == family.router.input_norm) {
      blocks[place->layer].push_back({name, kInputNorm});
    }
  }
  blocks_ = std::move(blocks);
}

}  // namespace moiety::formats
