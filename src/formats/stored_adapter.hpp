// An adapter's tensors, sorted into layers and paired into updates. This much needs no model.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "formats/adapter_config.hpp"
#include "formats/model_spec.hpp"
#include "formats/tensor_folder.hpp"

namespace moiety::formats {

/// One lora_A with its lora_B, both of a float type and of the rank that the config gives.
struct Update {
  Module module;
  /// Fused: A is [E r, a] and B is [b, E r]. Otherwise each is one matrix, or a stack of E or 1 of them.
  bool fused = false;
  std::string name;  // as the config's patterns see it
  const StoredTensor* a = nullptr;
  const StoredTensor* b = nullptr;
  std::int64_t rank = 0;
  double scale = 0;
};

class StoredAdapter {
 public:
  using Tensors = std::vector<const StoredTensor*>;

  /// Without a model, a layer counts as MoE if the adapter names a module in it that only MoE blocks have.
  StoredAdapter(const std::filesystem::path& folder, const ModelSpec* model);

  const AdapterConfig& config() const { return config_; }
  /// The tensors of each MoE block, by layer.
  const std::map<int, Tensors>& blocks() const { return blocks_; }
  const Tensors& outside() const { return outside_; }

  /// Throws if no layer can take this adapter: it is not plain LoRA, or its names show that it is for another model.
  void check_whole() const;
  /// Throws if a tensor of this layer's block would not be applied. What had to be assumed is added to `notes`.
  std::vector<Update> updates(int layer, std::set<std::string>& notes);

 private:
  const ModelSpec* model_;
  AdapterConfig config_;
  TensorFolder folder_;
  std::map<int, Tensors> blocks_;
  Tensors outside_;
};

/// Says that the tensor does not fit the model, and why.
[[noreturn]] void for_another_model(const StoredTensor& tensor, std::string_view why);

/// Throws if a value is NaN or infinite, or would be as `dtype`.
void check_values(std::span<const StoredTensor* const> tensors, DType dtype);

}  // namespace moiety::formats
