// The benchmark behind `moiety bench`. docs/performance.md describes its method.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "moiety/device.hpp"

namespace moiety::bench {

struct Request {
  Device device;
  std::string suite = "standard";  ///< or "costs", "traffic", "adapters", "slabs", "dispatch", "linear", "training"
  /// Names that Shape::parse knows, or sizes as ExKxHxI, such as "64x4x1024x512". Empty for the suite's own.
  /// Those of "linear" are as `dense_shapes` takes them.
  std::vector<std::string> shapes;
  std::vector<std::int64_t> tokens;  ///< empty for the suite's own
  std::string weights = "bf16";      ///< or any that WeightKind::called knows; "f32" on the CPU only
  int threads = 0;                   ///< on the CPU; 0 for as many as the process may use
  bool json = false;
  bool every_tile = false;  ///< on a GPU, also time each tile shape
  std::string backend = "auto";
  /// On the CPU, the most memory to count as free. With too little to flush the caches, times come out too short.
  std::size_t most_host_bytes = SIZE_MAX;
};

/// Writes a table, or JSON, to `out`, and a line for each step to `progress`. A bad request throws `Error` before
/// anything is measured. A case that fails, or gives a wrong result, is reported with the reason and without a time;
/// the others still run, and the result is false.
[[nodiscard]] bool run(const Request& request, std::ostream& out, std::ostream& progress);

}  // namespace moiety::bench
