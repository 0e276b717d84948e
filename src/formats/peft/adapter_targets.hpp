// Which modules an adapter's config targets.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/settings.hpp"
#include "formats/model/model_spec.hpp"
#include "formats/peft/patterns.hpp"

namespace moiety::formats {

/// Names are paths of modules or of the experts' parameters, without "base_model.model." and ".base_layer".
class ConfigTargets {
 public:
  using Names = std::set<std::string, std::less<>>;

  explicit ConfigTargets(const Settings& config);

  const Names& parameters() const { return parameters_; }
  /// Whether target_parameters lists this name or a tail of it.
  bool has_parameter(std::string_view name) const;
  /// Some engines' configs name no targets, and go by the tensors.
  bool is_stated() const { return is_stated_; }
  bool is_all_linear() const { return is_all_linear_; }

  bool excludes(std::string_view name);
  /// PEFT's rule for exactly this name, apart from `excludes`. A config that names no targets selects everything.
  bool selects(std::string_view name);
  /// Converters and engines rename tensors and leave the config alone, so this tries the other names of the same
  /// matrix too. It gives the first that is selected. Other prefixes are tried only if `any_prefix` says so.
  std::optional<std::string> selected_as(std::string_view name, const ModelSpec* model, bool any_prefix = true);

 private:
  // A list of names and tails of names, or one regular expression for the whole name.
  struct Modules {
    Modules(const Settings& config, std::string_view key);
    bool matches(std::string_view name);

    Names names;
    std::optional<PatternTable> expression;
  };

  Modules modules_;
  Modules excluded_;
  Names parameters_;
  std::set<std::int64_t> layers_;  // empty for all
  bool is_all_linear_ = false;
  bool is_stated_ = false;
};

/// A decoder's module under the block names that transformers has had for it, and, if `any_prefix`, under each path
/// that a model's layers can have. `name` itself is the first.
std::vector<std::string> respellings(std::string_view name, const ModelSpec* model, bool any_prefix = true);

}  // namespace moiety::formats
