#pragma once

#include <cstddef>
#include <memory_resource>
#include <vector>

namespace moiety {

namespace detail {
template <class T, std::size_t kInPlace>
struct ShortListMemory {
  alignas(T) std::byte bytes[kInPlace * sizeof(T)];
  std::pmr::monotonic_buffer_resource resource{bytes, sizeof(bytes)};
};
}  // namespace detail

/// A vector that allocates only beyond its first few elements, for steps that promise not to.
template <class T, std::size_t kInPlace = 2>
class ShortList : private detail::ShortListMemory<T, kInPlace>, public std::pmr::vector<T> {
 public:
  ShortList() : std::pmr::vector<T>(&this->resource) { this->reserve(kInPlace); }
};

}  // namespace moiety
