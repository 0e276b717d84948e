// Structs that start with `struct_size`: the caller's may be from an earlier or a later header than ours.
#pragma once

#include <algorithm>
#include <cstring>

#include "c_api/status.hpp"

namespace moiety::c_api {

/// Writes as much of `value` as the caller's struct holds, and zeros after it.
template <class Struct>
void write_struct(Struct* to, std::size_t size, Struct value) {
  if (to == nullptr || size < sizeof(value.struct_size)) return;
  value.struct_size = size;
  std::memset(static_cast<void*>(to), 0, size);
  std::memcpy(static_cast<void*>(to), &value, std::min(size, sizeof(Struct)));
}

template <class Struct>
std::size_t size_of_struct(const Struct* given, const char* name) {
  constexpr std::size_t kImplausible = 1 << 16;
  const std::size_t size = required(given, name)->struct_size;
  if (size < sizeof(size) || size % alignof(Struct) != 0 || size >= kImplausible) {
    fail(ErrorCode::kInvalidArgument, "{}: its struct_size is {}; start it with its init function", name, size);
  }
  return size;
}

[[noreturn]] inline void refuse_later_field(const char* name) {
  fail(ErrorCode::kUnsupported, "{}: it sets a field that moiety {} does not have", name, moiety_version());
}

void check_reserved(const auto& given, const char* name) {
  if (given.reserved) refuse_later_field(name);
}

/// Fields that the caller's struct lacks keep their defaults. Those that ours lacks must be unset.
template <class Struct>
Struct read_struct(const Struct* given, const char* name, void (*init)(Struct*, std::size_t)) {
  const std::size_t size = size_of_struct(given, name);
  const std::size_t known = std::min(size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    refuse_later_field(name);
  }
  Struct result;
  init(&result, sizeof(Struct));
  std::memcpy(static_cast<void*>(&result), given, known);
  return result;
}

}  // namespace moiety::c_api
