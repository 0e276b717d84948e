#include <algorithm>
#include <array>
#include <cstring>
#include <fstream>
#include <limits>
#include <map>

#include "bench/host_rates.hpp"
#include "bench/machine.hpp"
#include "bench/timing.hpp"
#include "core/text.hpp"
#include "core/threads.hpp"

namespace moiety::bench {
namespace {

// What follows the colon on the line that starts with `key`; empty if there is none.
std::string system_field(const char* path, std::string_view key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    const std::size_t start = line.find_first_not_of(" \t:", key.size());
    if (line.starts_with(key) && start != std::string::npos) return line.substr(start);
  }
  return {};
}

class HostMachine final : public Machine {
 public:
  HostMachine(int threads, std::size_t most_bytes)
      : threads_(threads > 0 ? threads : cpu::usable_threads()), most_bytes_(most_bytes) {}

  Device device() const override { return {}; }
  std::string name() const override {
    const std::string model = system_field("/proc/cpuinfo", "model name");
    return text("{}, {} thread{}", model.empty() ? "CPU" : model, threads_, threads_ == 1 ? "" : "s");
  }
  Stream stream() const override { return {}; }
  int threads() const override { return threads_; }

  std::size_t free_bytes() const override {
    const std::string kibibytes = system_field("/proc/meminfo", "MemAvailable");
    std::size_t bytes = kibibytes.empty() ? std::numeric_limits<std::int64_t>::max() : std::stoull(kibibytes) * 1024;
    for (const char* path : {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
      if (std::size_t limit = 0; std::ifstream(path) >> limit) bytes = std::min(bytes, limit);
    }
    return std::min(bytes, most_bytes_);
  }

  Rates measure_rates(DType dtype) const override {
    const RateTimers& timers = *rate_timers(dtype);
    const std::vector<double> times = interleaved_medians(std::array{timers.byte, timers.operation}, 5);
    return timers.rates(times[0], times[1]);
  }
  const RateTimers* rate_timers(DType dtype) const override {
    if (!rate_timers_.contains(dtype)) rate_timers_[dtype] = host_rate_timers(dtype, threads_, free_bytes() / 2);
    return &rate_timers_.at(dtype);
  }

  Tensor random(DType dtype, std::initializer_list<std::int64_t> shape, float deviation,
                std::uint64_t seed) const override {
    Tensor tensor(dtype, {}, shape);
    void* data = tensor.view().data;
    const std::int64_t count = tensor.view().elements();
#pragma omp parallel for num_threads(threads_)
    for (std::int64_t i = 0; i < count; ++i) store_float(data, dtype, i, deviation * random_value(i, seed));
    return tensor;
  }

  std::vector<float> multiply(const TensorView& matrix, std::span<const float> vector) const override {
    const std::int64_t rows = matrix.shape[0];
    const std::int64_t columns = matrix.shape[1];
    std::vector<float> product(rows);
#pragma omp parallel for num_threads(threads_) if (rows * columns > 1 << 16)
    for (std::int64_t row = 0; row < rows; ++row) {
      double sum = 0;
      for (std::int64_t i = 0; i < columns; ++i) {
        sum += load_float(matrix.data, matrix.dtype, row * columns + i) * vector[i];
      }
      product[row] = static_cast<float>(sum);
    }
    return product;
  }

  void plain_copy(void* to, const void* from, std::size_t bytes) const override { std::memcpy(to, from, bytes); }
  // A server's last cache can hold all the weights that a short batch reads. A model's other layers would push them
  // out.
  Timer record(std::function<void()> work) const override {
    if (!flush_) flush_ = cache_flush(threads_, free_bytes() / 4);
    return [flush = flush_, timer = wall_timer(std::move(work))] {
      flush();
      return timer();
    };
  }

 private:
  int threads_;
  std::size_t most_bytes_;
  mutable std::function<void()> flush_;
  mutable std::map<DType, RateTimers> rate_timers_;
};

}  // namespace

std::unique_ptr<Machine> host_machine(int threads, std::size_t most_bytes) {
  return std::make_unique<HostMachine>(threads, most_bytes);
}

}  // namespace moiety::bench
