// Typed values from a config file. A key that is null counts as absent, and an error names the file and the key.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/io/json.hpp"

namespace moiety::formats {

/// A key is required unless it is given a fallback.
class Settings {
 public:
  using Keys = std::set<std::string, std::less<>>;

  /// Every key that is looked up is added to `asked`, if that is given.
  Settings(const Json& object, const std::filesystem::path& file, Keys* asked = nullptr)
      : object_(object), file_(file), asked_(asked) {}

  const std::filesystem::path& file() const { return file_; }
  const Json& operator[](std::string_view key) const;
  /// The object at `key`. If that is absent or no object, it has no keys.
  Settings section(std::string_view key) const { return {(*this)[key], file_}; }
  bool has(std::string_view key) const { return !is_null((*this)[key]); }
  /// For the few keys where transformers takes null to mean "none", not "the default".
  bool is_explicit_null(std::string_view key) const { return !has(key) && mentions(key); }
  /// Whether the key is there, even as null.
  bool mentions(std::string_view key) const;

  std::int64_t integer(std::string_view key, std::int64_t least, std::int64_t most,
                       std::optional<std::int64_t> fallback = {}) const;
  /// Finite as a float.
  double number(std::string_view key, double fallback) const;
  bool flag(std::string_view key, bool fallback = false) const;
  std::string string(std::string_view key, std::optional<std::string_view> fallback = {}) const;
  std::vector<std::int64_t> integers(std::string_view key) const;
  std::vector<std::string> strings(std::string_view key) const;

  [[noreturn]] void reject(std::string_view key, std::string_view expected) const;

 private:
  template <class Item, class Read>
  std::vector<Item> list(std::string_view key, std::string_view expected, Read read) const;

  const Json& object_;
  const std::filesystem::path& file_;
  Keys* asked_;
};

/// Whether `value` is a number that a float can hold.
bool is_finite_number(const Json& value);

}  // namespace moiety::formats
