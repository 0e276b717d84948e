#include "bench/timing.hpp"

#include <algorithm>
#include <chrono>

namespace moiety::bench {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kLeastRounds = 3;
constexpr std::chrono::milliseconds kPatiencePerRound{100};

}  // namespace

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Timer wall_timer(std::function<void()> work) {
  return [work = std::move(work)] {
    const auto start = Clock::now();
    work();
    return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
  };
}

std::vector<double> interleaved_medians(std::span<const Timer> timers, int rounds) {
  std::vector<std::vector<double>> times(timers.size());
  const auto deadline = Clock::now() + rounds * kPatiencePerRound;
  for (int round = 0; round < rounds && (round < kLeastRounds || Clock::now() < deadline); ++round) {
    for (std::size_t turn = 0; turn < timers.size(); ++turn) {
      const std::size_t index = round % 2 == 0 ? turn : timers.size() - 1 - turn;
      times[index].push_back(timers[index]());
    }
  }
  std::vector<double> medians(timers.size());
  std::transform(times.begin(), times.end(), medians.begin(), median);
  return medians;
}

}  // namespace moiety::bench
