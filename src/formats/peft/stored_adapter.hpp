// One version of an adapter's files, with its tensors sorted into layers. This much needs no model.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "formats/io/tensor_folder.hpp"
#include "formats/peft/pairing.hpp"

namespace moiety::formats {

/// The files stay open, so every layer that is read from it sees the same save. One thread may use it at a time.
class StoredAdapter {
 public:
  using Tensors = std::vector<const AdapterTensor*>;

  /// Without a model, a layer counts as MoE if the adapter names a module in it that only MoE blocks have.
  StoredAdapter(const std::filesystem::path& folder, std::optional<ModelSpec> model, const AdapterLayout& layout);

  const Folder& folder() const { return folder_; }
  const TensorFolder& tensors() const { return tensors_; }
  /// Null if there is none.
  const ModelSpec* model() const { return model_ ? &*model_ : nullptr; }
  AdapterConfig& config() { return config_; }
  /// The tensors of each MoE block, by layer.
  const std::map<int, Tensors>& blocks() const { return blocks_; }
  const Tensors& outside() const { return outside_; }

  /// Sorts the tensors anew, for another of a model's sets of experts.
  void turn_to(ModelSpec model);

  /// Throws if no layer can take this adapter: it is not plain LoRA, some of its factors are in no file that is read,
  /// or its names show that it is for another model.
  void check_whole() const;
  /// Throws if a tensor of this layer's block would not be applied or does not fit the model, or if the tensors and the
  /// config's targets differ.
  std::vector<Update> updates(int layer, Notes& notes);
  /// Throws unless the config targets `name`, which `tensor` adapts. Gives the name by which it does.
  std::string require_targeted(std::string_view name, const AdapterTensor& tensor);

 private:
  void add(const StoredTensor& tensor);
  void sort_into_layers();
  void check_experts(std::span<const Update> updates, const Update& present, const std::string& targeted_as,
                     Notes& notes);

  std::optional<ModelSpec> model_;
  Folder folder_;
  AdapterConfig config_;
  TensorFolder tensors_;
  std::deque<SafetensorsFile> further_files_;
  std::deque<AdapterTensor> translated_;
  std::map<int, Tensors> blocks_;
  Tensors outside_;
};

/// Throws if a value is NaN or infinite, or would be as `dtype`.
void check_values(std::span<const AdapterTensor* const> tensors, DType dtype);

}  // namespace moiety::formats
