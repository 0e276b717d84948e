// Formatting and errors. Only text.cpp compiles {fmt}'s implementation.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

#include "moiety/error.hpp"
#include "moiety/tensor.hpp"

namespace moiety {

std::string format_text(fmt::string_view pattern, fmt::format_args args);

template <class... Args>
std::string text(fmt::format_string<Args...> pattern, Args&&... args) {
  return format_text(pattern, fmt::make_format_args(args...));
}

template <class... Args>
[[noreturn]] void fail(ErrorCode code, fmt::format_string<Args...> pattern, Args&&... args) {
  throw Error(code, format_text(pattern, fmt::make_format_args(args...)));
}

/// Makes text safe to show: control characters and broken UTF-8 are escaped. Doing so twice changes nothing more.
/// `Error` does it for every message.
std::string printable(std::string_view raw);

/// "[4, 64]"
std::string shape_text(const TensorView& view);

}  // namespace moiety
