// JSON as Python writes it. Only json.cpp compiles nlohmann/json.
#pragma once

#include <concepts>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace moiety::formats {

class File;

/// A value. Objects keep the file's order, and their repeated keys.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  // NOLINTBEGIN(google-explicit-constructor)
  Json() = default;
  Json(bool value) : value_(value) {}
  Json(std::integral auto value) : value_(static_cast<std::int64_t>(value)) {}
  Json(double value) : value_(value) {}
  Json(std::string value) : value_(std::move(value)) {}
  Json(std::string_view value) : value_(std::string(value)) {}
  Json(const char* value) : value_(std::string(value)) {}
  Json(Array value) : value_(std::move(value)) {}
  Json(Object value) : value_(std::move(value)) {}
  // NOLINTEND(google-explicit-constructor)

  /// The value if it is a T, or else null.
  template <class T>
  const T* as() const {
    return std::get_if<T>(&value_);
  }
  template <class T>
  T* as() {
    return std::get_if<T>(&value_);
  }
  bool is_null() const { return value_.index() == 0; }
  /// As Python's bool(): false for null, false, 0 and whatever is empty.
  bool is_set() const;
  /// 16.0 counts as 16.
  std::optional<std::int64_t> integer() const;
  std::optional<double> number() const;

  /// The last member called `key`, as in Python, if this is an object and has one.
  const Json* find(std::string_view key) const;
  /// As `find`, with null for a member that is not there.
  const Json& operator[](std::string_view key) const;

  /// In ASCII, and on one line if `indent` is negative.
  std::string dump(int indent = -1) const;

 private:
  std::variant<std::monostate, bool, std::int64_t, double, std::string, Array, Object> value_;
};

/// Takes a byte-order mark, NaN and Infinity too. `file` is for messages. The result is an object.
Json parse_json(std::string_view source, const std::filesystem::path& file);
Json read_json(const File& file);
Json read_json(const std::filesystem::path& file);

}  // namespace moiety::formats
