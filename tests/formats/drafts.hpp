// Copies of the committed cases, to change and then load.
#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "formats/formats.hpp"
#include "formats/io/json.hpp"
#include "moiety/error.hpp"
#include "support/case.hpp"
#include "support/compare.hpp"
#include "support/tensors.hpp"

namespace moiety::test {

namespace fs = std::filesystem;
using formats::Json;
using formats::LoadedFactors;
using formats::LoadedLayer;

/// Before a name in the block of layer 1.
inline const std::string kBlock = "model.layers.1.mlp.";
inline const std::string kAdapterBlock = "base_model.model." + kBlock;
inline const std::string kExperts = kAdapterBlock + "experts.";

inline const std::string kLayouts = "qwen3_moe_layouts";  // a case with E = 4, H = I = 32
/// An adapter's files.
inline const std::string kTensors = "adapter_model.safetensors";
inline const std::string kConfig = "adapter_config.json";

fs::path model_of(const std::string& name);
fs::path adapter_of(const std::string& name, const std::string& adapter);

std::string read_bytes(const fs::path& file);
/// As if long ago, so that reading need not wait for the file to fall quiet.
void write_bytes(const fs::path& file, std::string_view bytes);
/// A header's length, the header, and the data.
std::string safetensors_bytes(const std::string& header, const std::string& data = "");
std::shared_ptr<const Json> json(const std::string& source);

/// The members of a JSON object: from each key to the text of its value.
using Members = std::map<std::string, std::string>;
Members texts_of(const Json& object);
std::string object_text(const Members& members);

/// A folder that is removed afterwards. Its name has spaces and accents, so every test shows that those work.
class Scratch {
 public:
  /// With a copy of the files in `source`, if that is given.
  explicit Scratch(const fs::path& source = {});
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

/// An unsharded model or an adapter, in memory.
class Draft {
 public:
  explicit Draft(const fs::path& source);

  /// `members` is JSON without its braces.
  Draft& set(const std::string& members);
  Draft& erase(const std::string& key);
  /// Adds or replaces a tensor of random values.
  Draft& put(const std::string& name, const Shape& shape, DType dtype = DType::kF32);
  /// Of every tensor whose name holds `part`.
  Draft& drop(const std::string& part);
  Draft& rename(const std::string& part, const std::string& replacement);
  /// Writes the files, and gives their folder.
  const fs::path& save();

  std::map<std::string, TensorView> tensors;

 private:
  std::string config_name_;
  std::string tensors_name_;
  Members config_;
  Tensors memory_;
  Scratch folder_;
};

LoadedLayer load_model(const fs::path& folder, int index = 1);
/// For layer 1 of a case's model.
LoadedFactors load_factors(const fs::path& folder, const std::string& model = "qwen3_moe",
                           const AdapterLayout& layout = {});

/// scale B A, row by row; empty if the adapter leaves the target alone.
std::vector<float> update_of(const LoadedFactors& loaded, Target target, int expert = 0);
/// Whether they change every matrix alike, and change at least one.
bool same_updates(const LoadedFactors& first, const LoadedFactors& second);
bool same_weights(const LoadedLayer& first, const LoadedLayer& second);

/// All of them, in one string.
std::string notes_of(const LoadedFactors& loaded);

testing::AssertionResult holds(const std::string& whole, const std::vector<std::string>& parts);
/// Whether `action` throws an Error whose message holds all of `parts`.
testing::AssertionResult refused(const std::vector<std::string>& parts, const std::function<void()>& action,
                                 ErrorCode code = ErrorCode::kBadFile);
/// Whether the adapter is refused in that way, as a bad file.
testing::AssertionResult is_bad(Draft& draft, const std::vector<std::string>& parts);

}  // namespace moiety::test
