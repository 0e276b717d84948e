// Not public. One version of an adapter's files, for the Python package to read all of a whole model's adapter from.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "moiety/detail/checkpoint.hpp"

namespace moiety {
namespace formats {
class StoredAdapter;
}

namespace detail {

/// A tensor outside the MoE blocks.
struct DenseAdapterTensor {
  std::string key;           ///< in the file
  std::optional<int> layer;  ///< of the text decoder, if it lies in one
  std::string name;          ///< within that layer, or else within the model, and without an adapter's name
  RawTensor values;
  /// Of its module. They are 0 for a tensor that is not LoRA's, and so replaces one of the model's.
  std::int64_t rank = 0;
  double scale = 0;
};

/// Each read throws if the files have been written to since they were opened. One thread may use it at a time.
class AdapterFiles {
 public:
  AdapterFiles(const Model& model, const std::filesystem::path& folder, const AdapterLayout& layout);

  /// For a model with several sets of experts: what follows is read for this one.
  void turn_to(const Model& model);
  /// As `Layer::read_adapter`, without the notes on the adapter as a whole. The layer must be one of that model.
  HostAdapter read(const Layer& layer);
  HostAdapter read(const Experts& experts);
  /// Those notes.
  std::vector<std::string> notes();
  /// Multi-token prediction is left out. Throws if the config does not target one of the modules.
  std::vector<DenseAdapterTensor> read_dense();
  /// Whether it has more than plain LoRA for a router or a shared expert, such as DoRA, which no `Layer` takes.
  bool exceeds_lora_beside_experts() const;
  /// Whether the config names the module at `path` as a target.
  bool targets(const std::string& path);
  /// A key of the config that is true or false.
  bool flag(const std::string& key);
  /// Any key of the config, as JSON.
  std::string setting(const std::string& key);

 private:
  std::filesystem::path folder_;
  std::shared_ptr<formats::StoredAdapter> stored_;
};

}  // namespace detail
}  // namespace moiety
