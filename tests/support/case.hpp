// The committed checkpoints and adapters, with the outputs that transformers and PEFT give.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "formats/io/safetensors.hpp"
#include "formats/io/settings.hpp"
#include "support/rig.hpp"

namespace moiety::test {

/// Under ctest, the working folder is the project's root.
inline const std::filesystem::path kCases = "tests/cases";

inline std::vector<std::string> case_names() {
  std::vector<std::string> names;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(kCases, missing)) {
    if (exists(entry.path() / "case.json")) names.push_back(entry.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

struct Case {
  explicit Case(const std::string& name) : folder(kCases / name) {}

  /// With all of its adapters.
  LayerRig load(const std::string& backend, LoadOptions options = {}) const {
    options.backend = backend;
    LayerRig rig(Layer::load(folder / "model", layer, options));
    for (const std::string& name : description.strings("adapters")) {
      rig.layer.load_adapter(folder / "adapters" / name);
    }
    return rig;
  }
  LayerBatch batch() const { return {.input = input, .adapters = {.ids = adapter_ids}}; }

  std::filesystem::path folder;
  std::shared_ptr<const formats::Json> root = formats::read_json(formats::File(folder / "case.json"));
  formats::Settings description{*root, folder};
  int layer = static_cast<int>(description.integer("layer", 0, 4096));
  formats::SafetensorsFile file{folder / "expected.safetensors"};
  Tensor input = file.at("hidden_states").read();
  Tensor adapter_ids = file.at("adapter_ids").read();
  Tensor output = file.at("output").read();
};

class OnEveryCase : public testing::TestWithParam<std::tuple<std::string, std::string>> {
 protected:
  void SetUp() override {
    if (is_gpu(backend()) && !has_gpu()) GTEST_SKIP() << "no GPU that this build can use";
  }
  static const std::string& backend() { return std::get<1>(GetParam()); }

  const Case given{std::get<0>(GetParam())};
};

}  // namespace moiety::test

#define MOIETY_ON_EVERY_CASE(Suite)                                                                                \
  INSTANTIATE_TEST_SUITE_P(                                                                                        \
      , Suite,                                                                                                     \
      testing::Combine(testing::ValuesIn(case_names()), testing::Values("reference", "cpu", "cuda", "cuda-sm80")), \
      [](const auto& info) { return std::get<0>(info.param) + "_" + name_in_tests(std::get<1>(info.param)); })
