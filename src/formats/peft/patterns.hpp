// Matches the Python regular expressions of an adapter's config. An adapter may come from anyone, and one expression
// can backtrack for hours, so PCRE2 runs them within the budgets of io/limits.hpp.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace moiety::formats {

/// Matching is bounded in steps, depth and memory; past a bound it throws.
class PatternTable {
 public:
  /// What a pattern must match: the whole name, or else also all that follows one of its dots.
  enum Extent { kWholeName, kAnyTail };

  /// `key` and `file` are for messages.
  PatternTable(const std::vector<std::string_view>& patterns, std::string_view key, const std::filesystem::path& file,
               Extent extent = kAnyTail);
  PatternTable(PatternTable&&) noexcept;
  ~PatternTable();

  /// The first pattern that matches.
  std::optional<std::size_t> find(std::string_view name);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace moiety::formats
