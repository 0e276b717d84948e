// The keys of PEFT's rank_pattern and alpha_pattern: Python regular expressions, from a file that nobody vouches for.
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
  /// `key` and `file` are for messages.
  PatternTable(const std::vector<std::string_view>& patterns, std::string_view key, const std::filesystem::path& file);
  PatternTable(PatternTable&&) noexcept;
  ~PatternTable();

  /// The first pattern that matches all of `name`, or all that follows one of its dots.
  std::optional<std::size_t> find(std::string_view name);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace moiety::formats
