#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numeric.hpp"

namespace moiety {

/// Cuts a workspace into aligned arrays. Without a base it only counts, so one function gives both layout and size.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  explicit Arena(void* base = nullptr) : base_(static_cast<std::byte*>(base)) {}

  template <class T>
  T* take(std::int64_t count) {
    std::byte* start = base_ == nullptr ? nullptr : base_ + used_;
    used_ += round_up(static_cast<std::size_t>(count) * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(start);
  }
  std::size_t used() const { return used_; }

 private:
  std::byte* base_;
  std::size_t used_ = 0;
};

}  // namespace moiety
