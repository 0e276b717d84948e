// moiety's structs cross to and from Python as dictionaries, whose keys are the names in `for_each_field`.
// Enumerations cross by name.
#pragma once

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <optional>
#include <string_view>
#include <type_traits>

#include "batch_fields.hpp"
#include "callbacks.hpp"
#include "moiety/detail/fields.hpp"
#include "views.hpp"

namespace moiety::python {

using detail::for_each_field;

[[noreturn]] inline void refuse_unknown(std::string_view key) { refuse(key, "there is no such field here"); }

template <class T>
T cast_or_refuse(std::string_view name, nb::handle value) {
  T result{};
  if (!nb::try_cast(value, result)) refuse(name, std::string("it cannot be ") + nb::repr(value).c_str());
  return result;
}

template <class Struct>
Struct from_dict(const nb::dict& values, Struct result = {});

template <class T>
void read_field(std::string_view name, nb::handle value, T& field) {
  if constexpr (std::is_enum_v<T>) {
    field = detail::parse_enum<T>(name, cast_or_refuse<std::string>(name, value));
  } else if constexpr (std::is_same_v<T, TensorView>) {
    field = Array(value, name).view();
  } else if constexpr (std::is_same_v<T, Device>) {
    field = Device::parse(cast_or_refuse<std::string>(name, value));
  } else if constexpr (std::is_same_v<T, Shard>) {
    const auto [index, count] = cast_or_refuse<std::pair<int, int>>(name, value);
    field = {index, count};
  } else if constexpr (std::is_same_v<T, Hook>) {
    field = to_hook(value);
  } else if constexpr (std::is_same_v<T, Quantization> || std::is_same_v<T, QuantizeOptions>) {
    field = from_dict(cast_or_refuse<nb::dict>(name, value), field);
  } else {
    field = cast_or_refuse<T>(name, value);
  }
}

template <class T>
void read_field(std::string_view name, nb::handle value, std::optional<T>& field) {
  value.is_none() ? field.reset() : read_field(name, value, field.emplace());
}

/// A field that has no key keeps its value in `result`. A key that names no field is refused.
template <class Struct>
Struct from_dict(const nb::dict& values, Struct result) {
  std::vector<std::string> known;
  for_each_field(result, [&](std::string_view name, auto& field, auto... /*rule*/) {
    const nb::str key(name.data(), name.size());
    if (!values.contains(key)) return;
    read_field(name, nb::object(values[key]), field);
    known.emplace_back(name);
  });
  for (const auto [key, value] : values) {
    const auto name = cast_or_refuse<std::string>("a key", key);
    if (std::ranges::count(known, name) == 0) refuse_unknown(name);
  }
  return result;
}

/// Of weights it gives the tensors only, and leaves out those that are not defined or that a back end has repacked.
template <class Struct>
nb::dict to_dict(Struct source, nb::handle owner = nb::none()) {
  nb::dict result;
  for_each_field(source, [&]<class T>(std::string_view name, T& field, auto... /*rule*/) {
    const auto key = [&] { return nb::str(name.data(), name.size()); };
    if constexpr (std::is_same_v<T, TensorView>) {
      if (field.defined() && (field.data != nullptr || field.elements() == 0)) {
        result[key()] = View{field, nb::borrow(owner)};
      }
    } else if constexpr (std::is_enum_v<T>) {
      result[key()] = detail::enum_name(field);
    } else if constexpr (!std::is_same_v<T, Quantization>) {
      result[key()] = field;
    }
  });
  return result;
}

}  // namespace moiety::python
