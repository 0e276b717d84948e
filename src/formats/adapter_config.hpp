// What adapter_config.json says.
#pragma once

#include <array>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/patterns.hpp"
#include "formats/settings.hpp"

namespace moiety::formats {

struct RankAndScale {
  std::int64_t rank = 0;  // for each expert
  double scale = 0;
};

class AdapterConfig {
 public:
  using Version = std::array<int, 3>;

  explicit AdapterConfig(const std::filesystem::path& folder);
  AdapterConfig(const AdapterConfig&) = delete;
  AdapterConfig& operator=(const AdapterConfig&) = delete;

  const std::filesystem::path& file() const { return file_; }
  const Settings& settings() const { return settings_; }
  /// PEFT records it from 0.18.0 on.
  std::optional<Version> peft_version() const;

  /// `name` is a module's or a parameter's, without "base_model.model." and ".base_layer".
  RankAndScale rank_and_scale(std::string_view name);
  /// Whether target_parameters lists this name or a tail of it.
  bool targets_parameter(std::string_view name) const;
  const std::set<std::string, std::less<>>& target_parameters() const { return target_parameters_; }

  /// Throws for a variant of LoRA that changes every layer, or which tokens it applies to.
  void refuse_model_variants() const;
  /// Throws for a variant that changes only the modules that it adapts.
  void refuse_module_variants() const;

 private:
  // A default, and the patterns that override it.
  struct Overridden {
    double fallback;
    std::vector<double> values;
    PatternTable patterns;

    double at(std::string_view name);
  };
  Overridden read_overridden(double fallback, std::string_view key, bool is_rank) const;

  std::filesystem::path file_;
  Json root_;
  Settings settings_;
  Overridden ranks_;
  Overridden alphas_;
  bool rslora_;
  std::set<std::string, std::less<>> target_parameters_;
};

}  // namespace moiety::formats
