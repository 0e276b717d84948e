// Not public. One version of an adapter's files, for the Python package to read all of a whole model's adapter from.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "moiety/detail/dense.hpp"
#include "moiety/layer.hpp"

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
  /// `layer` is any of the model's, and must have been loaded from its checkpoint, as must those given to `read`.
  AdapterFiles(const Layer& layer, const std::filesystem::path& folder, const AdapterLayout& layout);

  /// As `Layer::read_adapter`, without the notes on the adapter as a whole.
  HostAdapter read(const Layer& layer);
  /// Those notes.
  std::vector<std::string> notes();
  /// Multi-token prediction is left out. Throws if the config does not target one of the modules.
  std::vector<DenseAdapterTensor> read_dense();
  /// Whether the config names the module at `path` as a target.
  bool targets(const std::string& path);
  /// A key of the config that is true or false.
  bool flag(const std::string& key);

 private:
  std::filesystem::path folder_;
  std::shared_ptr<formats::StoredAdapter> stored_;
};

}  // namespace detail
}  // namespace moiety
