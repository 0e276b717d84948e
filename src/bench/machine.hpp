// All that the benchmark does differently on each kind of device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "bench/floor.hpp"
#include "core/numeric.hpp"

namespace moiety::bench {

/// Does some work once, waits for it, and returns its time in µs.
using Timer = std::function<double()>;

/// They measure the rates of the floor once more at each call.
struct RateTimers {
  Timer byte;       ///< gives the µs that reading a byte takes
  Timer operation;  ///< the same for an operation of a matrix product
  std::string matrix_source;

  Rates rates(double byte_us, double operation_us) const { return {1 / byte_us, 1 / operation_us, matrix_source}; }
};

class Machine {
 public:
  virtual ~Machine() = default;

  virtual Device device() const = 0;
  virtual std::string name() const = 0;
  /// All of the benchmark's work goes here.
  virtual Stream stream() const = 0;
  /// For `Options::threads`.
  virtual int threads() const = 0;
  virtual std::size_t free_bytes() const = 0;
  /// Call it after freeing gigabytes: a GPU's memory is slower for a moment then.
  virtual void settle() const {}
  /// Calls `settle` if a gigabyte has been freed since something was last timed.
  virtual void settle_if_freed() const {}
  virtual Rates measure_rates(DType dtype) const = 0;
  /// Null unless other programs change the rates from moment to moment. Then they are measured in turns with each case.
  virtual const RateTimers* rate_timers(DType /*dtype*/) const { return nullptr; }
  /// Operations per µs of FP8 products, if a library can show it.
  virtual std::optional<double> measure_fp8_rate() const { return std::nullopt; }

  /// A tensor of `random_value`s.
  virtual Tensor random(DType dtype, std::initializer_list<std::int64_t> shape, float deviation,
                        std::uint64_t seed) const = 0;
  /// A contiguous matrix on the device times a vector on the host, by plain code that shares nothing with a back end.
  virtual std::vector<float> multiply(const TensorView& matrix, std::span<const float> vector) const = 0;
  /// The same for one expert of a quantised projection. Unless overridden, it must be in host memory.
  virtual std::vector<float> multiply_quantized(const Projection& projection, std::int64_t expert,
                                                std::span<const float> vector) const;
  /// The device's own memcpy.
  virtual void plain_copy(void* to, const void* from, std::size_t bytes) const = 0;
  /// On a GPU, captures `work` in a graph and times its replays.
  virtual Timer record(std::function<void()> work) const = 0;

  std::string backend = "auto";  ///< for `Options::backend`
};

/// It counts at most `most_bytes` of its memory as free.
std::unique_ptr<Machine> host_machine(int threads, std::size_t most_bytes);
/// Without cuBLAS, a kernel of our own gives the matrix rate.
std::unique_ptr<Machine> cuda_machine(int index, bool try_cublas = true);

/// Close to a standard normal value: the sum of three uniform ones, from a hash of the index and the seed.
MOIETY_HOST_DEVICE inline float random_value(std::uint64_t index, std::uint64_t seed) {
  std::uint64_t bits = (index + (seed << 40)) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  const auto sum = static_cast<int>((bits >> 48) + (bits >> 32 & 0xFFFF) + (bits >> 16 & 0xFFFF));
  return (static_cast<float>(sum) - 98302.5F) / 32768;
}

}  // namespace moiety::bench
