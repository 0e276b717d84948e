#include "formats/io/settings.hpp"

#include <cmath>
#include <limits>

#include "formats/io/file.hpp"

namespace moiety::formats {

bool is_finite_number(const Json& value) {
  return value.number() && std::abs(*value.number()) <= std::numeric_limits<float>::max();
}

const Json& Settings::operator[](std::string_view key) const {
  if (asked_ != nullptr) asked_->emplace(key);
  return object_[key];
}

void Settings::reject(std::string_view key, std::string_view expected) const {
  const Json& value = object_[key];
  if (value.is_null()) bad_file(file_, "'{}' is missing; expected {}", key, expected);
  const std::string shown = value.number() ? text("{}", *value.number()) : value.dump().substr(0, 100);
  bad_file(file_, "'{}' is {}; expected {}", key, shown, expected);
}

std::int64_t Settings::integer(std::string_view key, std::int64_t least, std::int64_t most,
                               std::optional<std::int64_t> fallback) const {
  const std::optional<std::int64_t> value = has(key) ? object_[key].integer() : fallback;
  if (!value || *value < least || *value > most) reject(key, text("a whole number from {} to {}", least, most));
  return *value;
}

double Settings::number(std::string_view key, double fallback) const {
  if (!has(key)) return fallback;
  if (!is_finite_number(object_[key])) reject(key, "a finite number");
  return *object_[key].number();
}

bool Settings::flag(std::string_view key, bool fallback) const {
  if (!has(key)) return fallback;
  const Json& value = object_[key];
  if (value.as<bool>() == nullptr && value.integer() != 0 && value.integer() != 1) reject(key, "true or false");
  return value.is_set();
}

std::string Settings::string(std::string_view key, std::optional<std::string_view> fallback) const {
  if (!has(key) && fallback) return std::string(*fallback);
  const auto* value = (*this)[key].as<std::string>();
  if (value == nullptr) reject(key, "a string");
  return *value;
}

std::vector<std::int64_t> Settings::integers(std::string_view key) const {
  std::vector<std::int64_t> values;
  if (!has(key)) return values;
  const auto* items = object_[key].as<Json::Array>();
  if (items == nullptr) reject(key, "a list of whole numbers");
  for (const Json& item : *items) {
    if (!item.integer()) reject(key, "a list of whole numbers");
    values.push_back(*item.integer());
  }
  return values;
}

std::vector<std::string> Settings::strings(std::string_view key) const {
  std::vector<std::string> values;
  if (!has(key)) return values;
  const auto* items = object_[key].as<Json::Array>();
  if (items == nullptr) reject(key, "a list of strings");
  for (const Json& item : *items) {
    if (item.as<std::string>() == nullptr) reject(key, "a list of strings");
    values.push_back(*item.as<std::string>());
  }
  return values;
}

}  // namespace moiety::formats
