// Checks of one argument. They allocate only to throw.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "moiety/tensor.hpp"

namespace moiety {

/// An argument's name, in parts that are joined with dots only for a message.
struct Name {
  std::string_view owner;
  std::string_view part;
  std::string_view field;

  Name(const char* whole) : owner(whole) {}  // NOLINT(google-explicit-constructor)
  Name(std::string_view owner, std::string_view part, std::string_view field = {})
      : owner(owner), part(part), field(field) {}
  std::string joined() const;
};

enum class Holds { kFloats, kIds, kScales, kF32, kI32, kU8, kE4M3 };

inline constexpr std::int64_t kAnySize = -1;
using Shape = std::initializer_list<std::int64_t>;

/// Reads nothing but the view's dtype and shape.
void check_shape(const Name& name, const TensorView& view, Holds holds, Shape shape);
/// That the view's address can be read as its dtype.
void check_address(const Name& name, const TensorView& view);
/// Both of those, and the device.
void check_tensor(const Name& name, const TensorView& view, Holds holds, Device device, Shape shape);
void check_optional(const Name& name, const TensorView& view, Holds holds, Device device, Shape shape);
/// As `check_tensor`, for a view that will be written.
void check_writable(const Name& name, const TensorView& view, Holds holds, Device device, Shape shape);
void check_range(const Name& name, std::int64_t value, std::int64_t lowest, std::int64_t highest);

/// False when the views certainly have no byte in common.
bool may_overlap(const TensorView& first, const TensorView& second);

}  // namespace moiety
