// Bounds on what a file may ask of the readers, far above any real file. docs/formats.md states them.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moiety::formats {

inline constexpr std::size_t kMaxJsonBytes = 100'000'000;  // a JSON file, or a safetensors header
inline constexpr std::size_t kMaxJsonValues = 8'000'000;
inline constexpr std::size_t kMaxJsonDepth = 64;
inline constexpr std::size_t kMaxNameBytes = 1024;  // of a tensor
inline constexpr std::int64_t kMaxLayers = 4096;
inline constexpr std::int64_t kMaxSize = 1 << 24;  // H, I and the other widths

inline constexpr std::size_t kMaxPatternBytes = 4096;
inline constexpr std::size_t kMaxExpressions = 4096;  // patterns of one table that are more than a name
// The budget of steps for matching the regular expressions of one key, such as rank_pattern: so many at the start, and
// so many more for each name that is looked up.
inline constexpr std::int64_t kPatternSteps = 10'000'000;
inline constexpr std::int64_t kPatternStepsPerName = 2'000;
// The one expression of target_modules does the work of a whole table, and trainers generate long ones.
inline constexpr std::int64_t kTargetStepsPerName = 20'000;

}  // namespace moiety::formats
