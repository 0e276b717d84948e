// The parts of `detail::Checkpoint` that make no layer. The others are beside `Layer` and `Experts`.
#include "moiety/detail/checkpoint.hpp"

#include "formats/model/dense.hpp"

namespace moiety::detail {

using namespace formats;

const std::vector<int>& Model::moe_layers() const { return spec->moe_layers; }
int Model::experts() const { return spec->experts; }

Checkpoint::Checkpoint(const std::filesystem::path& folder) : stored_(std::make_shared<StoredModel>(folder)) {
  if (block_module()) {
    stored_->spec();
  } else {
    read_common_spec(stored_->folder(), stored_->config());
  }
}

std::optional<std::string> Checkpoint::json(const std::string& name) {
  if (!stored_->folder().has(name)) return std::nullopt;
  return python_json_text(name == "config.json" ? stored_->config() : *read_json(stored_->folder().open(name)));
}

bool Checkpoint::has_row() const { return stored_->row() != nullptr; }

std::optional<BlockModule> Checkpoint::block_module() const {
  const Family* row = stored_->row();
  if (row == nullptr || row->stands_for == StandsFor::kNothing) return std::nullopt;
  return BlockModule{std::string(row->block), row->stands_for == StandsFor::kBlockThatReturnsPair};
}

std::vector<std::string> Checkpoint::tensor_names() {
  std::vector<std::string> names;
  for (const auto& [name, shard] : stored_->tensors().index()) names.push_back(name);
  return names;
}

void Checkpoint::describe(ExpertsDescription description) { stored_->describe(std::move(description)); }

Model Checkpoint::model() { return {std::make_shared<const ModelSpec>(stored_->spec())}; }

std::map<int, std::int64_t> Checkpoint::block_bytes() {
  TensorFolder& tensors = stored_->tensors();
  tensors.open_shards_that_mention("");
  std::map<int, std::int64_t> sizes;
  for (const int layer : stored_->spec().moe_layers) {
    std::int64_t& size = sizes[layer];
    for (const BlockTensor& tensor : stored_->block(layer)) size += tensors.at(tensor.name).bytes;
  }
  return sizes;
}

DenseWeights Checkpoint::read_dense(DType dtype, int threads) { return read_dense_weights(*stored_, dtype, threads); }

bool is_in_other_tower(const std::string& path) { return in_other_tower(path); }

}  // namespace moiety::detail
