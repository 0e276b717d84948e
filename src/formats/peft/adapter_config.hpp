// What adapter_config.json says, in PEFT's keys or in mlx-lm's.
#pragma once

#include <array>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/peft/adapter_targets.hpp"
#include "formats/peft/adapter_tensor.hpp"
#include "formats/peft/side_files.hpp"

namespace moiety::formats {

class AdapterConfig {
 public:
  using Version = std::array<int, 3>;

  AdapterConfig(Folder& folder, const AdapterLayout& asked);
  AdapterConfig(const AdapterConfig&) = delete;
  AdapterConfig& operator=(const AdapterConfig&) = delete;

  const std::filesystem::path& file() const { return file_; }
  const Settings& settings() const { return settings_; }
  const SideFiles& side_files() const { return side_files_; }
  /// Of the file of tensors, or of its index.
  std::string_view stem() const { return stem_; }
  /// Null if it names none.
  const std::string* base_model() const;
  bool uses_dora() const;
  /// PEFT records it from 0.18.0 on.
  std::optional<Version> peft_version() const;

  ConfigTargets& targets() { return targets_; }
  const ConfigTargets& targets() const { return targets_; }

  /// What the caller asked for, and else what the config declares under "moiety_layout".
  const AdapterLayout& layout() const { return layout_; }
  /// Throws, because only `option` of the layout can settle what the files mean.
  [[noreturn]] void ask_for(std::string_view option, std::string_view values, std::string_view why) const;

  /// `name` is a module's or a parameter's, without "base_model.model." and ".base_layer". `tensor` adapts it.
  RankAndScale rank_and_scale(std::string_view name, const AdapterTensor& tensor, const ModelSpec* model);
  /// From r and lora_alpha alone.
  RankAndScale plain_rank_and_scale() const;
  /// Where no pattern matches.
  double default_scale() const { return scale_of(alphas_.fallback, ranks_.fallback); }
  bool has_alpha() const { return is_mlx_ || settings_.has("lora_alpha"); }
  bool has_zero_alpha() const;

  /// Throws for a variant of LoRA that changes every layer, or which tokens it applies to.
  void refuse_model_variants() const;
  /// Throws for a variant that changes only the modules that it adapts.
  void refuse_module_variants() const;
  /// Throws for an init_lora_weights that changes the base weights of the modules that it adapts.
  void refuse_changed_base() const;

 private:
  // A default, and the patterns that override it.
  struct Overridden {
    double fallback;
    std::vector<double> values;
    PatternTable patterns;

    /// By the first pattern that matches one of the names.
    double at(std::span<const std::string> names);
  };
  double scale_of(double alpha, double rank) const;
  Overridden read_ranks() const;
  Overridden read_alphas() const;
  Overridden read_overridden(double fallback, std::string_view key, bool is_rank) const;

  std::filesystem::path file_;
  std::shared_ptr<const Json> root_;
  Settings settings_;
  std::string_view stem_;
  bool is_mlx_;  // then `alphas_` holds the scales themselves
  SideFiles side_files_;
  Overridden ranks_;
  Overridden alphas_;
  bool rslora_;
  ConfigTargets targets_;
  AdapterLayout layout_;
};

}  // namespace moiety::formats
