#include "formats/io/settings.hpp"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

#include "formats/io/file.hpp"

namespace moiety::formats {

bool is_finite_number(const Json& value) {
  return number_of(value) && std::abs(*number_of(value)) <= std::numeric_limits<float>::max();
}

const Json& Settings::operator[](std::string_view key) const {
  if (asked_ != nullptr) asked_->emplace(key);
  return member(object_, key);
}

bool Settings::mentions(std::string_view key) const { return object_.contains(std::string(key)); }

void Settings::reject(std::string_view key, std::string_view expected) const {
  const Json& value = member(object_, key);
  if (value.is_null()) bad_file(file_, "'{}' is missing; expected {}", key, expected);
  const std::string shown = number_of(value) ? text("{}", *number_of(value)) : json_text(value).substr(0, 100);
  bad_file(file_, "'{}' is {}; expected {}", key, shown, expected);
}

std::int64_t Settings::integer(std::string_view key, std::int64_t least, std::int64_t most,
                               std::optional<std::int64_t> fallback) const {
  const std::optional<std::int64_t> value = has(key) ? integer_of(member(object_, key)) : fallback;
  if (!value || *value < least || *value > most) reject(key, text("a whole number from {} to {}", least, most));
  return *value;
}

double Settings::number(std::string_view key, double fallback) const {
  if (!has(key)) return fallback;
  if (!is_finite_number(member(object_, key))) reject(key, "a finite number");
  return *number_of(member(object_, key));
}

bool Settings::flag(std::string_view key, bool fallback) const {
  if (!has(key)) return fallback;
  const Json& value = member(object_, key);
  if (!value.is_boolean() && integer_of(value) != 0 && integer_of(value) != 1) reject(key, "true or false");
  return is_set(value);
}

std::string Settings::string(std::string_view key, std::optional<std::string_view> fallback) const {
  if (!has(key) && fallback) return std::string(*fallback);
  const auto* value = string_of((*this)[key]);
  if (value == nullptr) reject(key, "a string");
  return *value;
}

template <class Item, class Read>
std::vector<Item> Settings::list(std::string_view key, std::string_view expected, Read read) const {
  const Json& items = (*this)[key];
  if (!items.is_array() && !items.is_null()) reject(key, expected);
  std::vector<Item> values;
  for (const Json& item : items) {
    const auto value = read(item);
    if (!value) reject(key, expected);
    values.push_back(*value);
  }
  return values;
}

std::vector<std::int64_t> Settings::integers(std::string_view key) const {
  return list<std::int64_t>(key, "a list of whole numbers", integer_of);
}

std::vector<std::string> Settings::strings(std::string_view key) const {
  return list<std::string>(key, "a list of strings", string_of);
}

}  // namespace moiety::formats
