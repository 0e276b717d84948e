// The range checks that moiety/detail/fields.hpp states.
#pragma once

#include <optional>
#include <string_view>
#include <type_traits>

#include "core/text.hpp"
#include "moiety/detail/fields.hpp"

namespace moiety {

template <class T>
void check_field(std::string_view name, const T& value, detail::Bounds bounds = {}) {
  if constexpr (std::is_enum_v<T>) {
    check_field(name, static_cast<int>(value), detail::between(0, static_cast<int>(detail::kLast<T>)));
  } else if constexpr (std::is_arithmetic_v<T>) {
    const auto number = static_cast<double>(value);
    if (number >= bounds.lowest && number <= bounds.highest) return;  // which NaN never is
    const std::string expected =
        bounds.words.empty() ? text("{} to {}", bounds.lowest, bounds.highest) : std::string(bounds.words);
    fail(ErrorCode::kInvalidArgument, "{}: expected {}, got {}", name, expected, value);
  }
}

template <class T>
void check_field(std::string_view name, const std::optional<T>& value, detail::Bounds bounds = {}) {
  if (value) check_field(name, *value, bounds);
}

/// Throws if a number is outside its bounds, or an enumeration has no such value.
template <class Struct>
void check_fields(Struct fields) {
  detail::for_each_field(
      fields, [](std::string_view name, const auto& value, auto... rule) { check_field(name, value, rule.bounds...); });
}

}  // namespace moiety
