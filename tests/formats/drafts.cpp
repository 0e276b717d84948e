#include "formats/drafts.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>

#include "formats/io/safetensors.hpp"

namespace moiety::test {

fs::path model_of(const std::string& name) { return kCases / name / "model"; }
fs::path adapter_of(const std::string& name, const std::string& adapter) {
  return kCases / name / "adapters" / adapter;
}

std::string read_bytes(const fs::path& file) {
  std::string bytes(fs::file_size(file), '\0');
  std::ifstream(file, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

static void backdate(const fs::path& file) {
  fs::last_write_time(file, fs::last_write_time(file) - std::chrono::hours(1));
}

void write_bytes(const fs::path& file, std::string_view bytes) {
  std::ofstream(file, std::ios::binary) << bytes;
  backdate(file);
}

std::string safetensors_bytes(const std::string& header, const std::string& data) {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

std::shared_ptr<const Json> json(const std::string& source) {
  return std::make_shared<const Json>(formats::parse_json(source, "test.json"));
}

Members texts_of(const Json& object) {
  Members members;
  for (const auto& [key, value] : formats::members_of(object)) members[std::string(key)] = formats::json_text(value);
  return members;
}

std::string object_text(const Members& members) {
  std::string joined;
  for (const auto& [key, value] : members) joined += text("{}\"{}\": {}", joined.empty() ? "" : ",\n", key, value);
  return "{" + joined + "}";
}

Scratch::Scratch(const fs::path& source) {
  std::string name = fs::temp_directory_path() / "moiety modèle à XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  path_ = name;
  if (source.empty()) return;
  for (const fs::directory_entry& file : fs::directory_iterator(source)) {
    write_bytes(path_ / file.path().filename(), read_bytes(file));
  }
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

Draft::Draft(const fs::path& source) {
  const std::string prefix = fs::exists(source / "config.json") ? "" : "adapter_";
  config_name_ = prefix + "config.json";
  tensors_name_ = prefix + "model.safetensors";
  config_ = texts_of(*json(read_bytes(source / config_name_)));
  const formats::SafetensorsFile file(source / tensors_name_);
  for (const auto& [name, stored] : file.tensors()) tensors[name] = memory_.clone(stored.read(), stored.view().dtype);
}

Draft& Draft::set(const std::string& members) {
  for (const auto& [key, value] : texts_of(*json("{" + members + "}"))) config_[key] = value;
  return *this;
}

Draft& Draft::erase(const std::string& key) {
  config_.erase(key);
  return *this;
}

Draft& Draft::put(const std::string& name, const Shape& shape, DType dtype) {
  tensors[name] = is_float(dtype) ? memory_.random(dtype, shape) : memory_.dirty(dtype, shape);
  return *this;
}

Draft& Draft::drop(const std::string& part) {
  EXPECT_GT(std::erase_if(tensors, [&](const auto& tensor) { return tensor.first.find(part) != part.npos; }), 0)
      << part;
  return *this;
}

Draft& Draft::rename(const std::string& part, const std::string& replacement) {
  std::map<std::string, TensorView> renamed;
  for (const auto& [old_name, tensor] : tensors) {
    std::string name = old_name;
    if (const std::size_t at = name.find(part); at != name.npos) name.replace(at, part.size(), replacement);
    renamed[name] = tensor;
  }
  EXPECT_TRUE(renamed != tensors) << part;
  tensors = std::move(renamed);
  return *this;
}

const fs::path& Draft::save() {
  write_bytes(folder_ / config_name_, object_text(config_));
  std::vector<formats::NamedTensor> named;
  for (const auto& [name, tensor] : tensors) named.push_back({name, tensor});
  formats::write_safetensors(folder_ / tensors_name_, named);
  backdate(folder_ / tensors_name_);
  return folder_.path();
}

LoadedLayer load_model(const fs::path& folder, int index) {
  return formats::load_layer({.folder = folder, .index = index});
}

LoadedFactors load_factors(const fs::path& folder, const std::string& model, const AdapterLayout& layout) {
  return formats::load_adapter(folder, *load_model(model_of(model)).spec, layout);
}

std::vector<float> update_of(const LoadedFactors& loaded, Target target, int expert) {
  const Lora& lora = loaded.adapter[target];
  if (!lora.defined()) return {};
  const std::vector<float> a = values_of(lora.a.select(0, lora.a.shape[0] == 1 ? 0 : expert));
  const std::vector<float> b = values_of(lora.b.select(0, lora.b.shape[0] == 1 ? 0 : expert));
  const std::int64_t rank = lora.a.shape[1];
  const std::int64_t in = lora.a.shape[2];
  std::vector<float> update(lora.b.shape[1] * in);
  for (std::int64_t at = 0; at < std::ssize(update); ++at) {
    for (std::int64_t j = 0; j < rank; ++j) update[at] += lora.scale * b[at / in * rank + j] * a[j * in + at % in];
  }
  return update;
}

bool same_updates(const LoadedFactors& first, const LoadedFactors& second) {
  bool any = false;
  for (int index = 0; index < kTargets; ++index) {
    const auto target = static_cast<Target>(index);
    std::int64_t experts = 0;
    for (const Lora& lora : {first.adapter[target], second.adapter[target]}) {
      experts = std::max({experts, lora.a.shape[0], lora.b.shape[0]});
    }
    for (int expert = 0; expert < experts; ++expert, any = true) {
      const auto near = [](float x, float y) { return std::abs(x - y) < 1e-5; };
      if (!std::ranges::equal(update_of(first, target, expert), update_of(second, target, expert), near)) return false;
    }
  }
  return any;
}

bool same_weights(const LoadedLayer& first, const LoadedLayer& second) {
  return std::ranges::equal(first.storage, second.storage,
                            [](const Tensor& x, const Tensor& y) { return same_bits(x, y); });
}

std::string notes_of(const LoadedFactors& loaded) {
  return std::accumulate(loaded.notes.begin(), loaded.notes.end(), std::string());
}

testing::AssertionResult holds(const std::string& whole, const std::vector<std::string>& parts) {
  for (const std::string& part : parts) {
    if (whole.find(part) == whole.npos) return testing::AssertionFailure() << "no \"" << part << "\" in: " << whole;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult refused(const std::vector<std::string>& parts, const std::function<void()>& action,
                                 ErrorCode code) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() == code) return holds(error.what(), parts);
    return testing::AssertionFailure() << "it threw code " << static_cast<int>(error.code()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "it did not throw";
}

testing::AssertionResult is_bad(Draft& draft, const std::vector<std::string>& parts) {
  return refused(parts, [&] { load_factors(draft.save()); });
}

}  // namespace moiety::test
