#include "bench/contenders.hpp"

#include <cstdlib>

#include "backends/backends.hpp"
#include "bench/check.hpp"
#include "bench/timing.hpp"

namespace moiety::bench {
namespace {

constexpr const char* kTileVariable = "MOIETY_CUDA_TILE";
constexpr int kRounds = 7;

Experts make_experts(const Model& model, std::size_t max_workspace_bytes) {
  Options options = model.options();
  options.max_workspace_bytes = max_workspace_bytes;
  return {model.config(), model.weights(), {}, options};
}

AdapterPool& emptied_pool(const Model& model, Experts& experts) {
  AdapterPool& pool = experts.adapters();
  for (const int slot : pool.ids()) pool.unload(slot, model.machine().stream());
  return pool;
}

}  // namespace

ForcedTile::ForcedTile(const std::string& name) {
  if (const char* value = std::getenv(kTileVariable)) before_ = value;
  setenv(kTileVariable, name.c_str(), 1);
}

ForcedTile::~ForcedTile() { before_ ? setenv(kTileVariable, before_->c_str(), 1) : unsetenv(kTileVariable); }

Contenders::Contenders(const Model& model, Results& results, std::size_t max_workspace_bytes)
    : results_(results), experts_(make_experts(model, max_workspace_bytes)) {
  if (!results.every_tile) return;
  for (const std::string& name : cuda_tile_names(
           experts_.backend(),
           {.device = experts_.device(), .routed = model.weights(), .fp8_activations = model.kind().fp8_activations})) {
    const ForcedTile forced(name);
    twins_.emplace_back(name, make_experts(model, max_workspace_bytes));
  }
}

std::vector<int> Contenders::load_adapters(const Model& model) {
  for (auto& [name, twin] : twins_) model.load_adapters(emptied_pool(model, twin));
  return model.load_adapters(emptied_pool(model, experts_));
}

std::vector<int> Contenders::attach_adapters(const Model& model) {
  for (auto& [name, twin] : twins_) model.attach_adapters(emptied_pool(model, twin));
  return model.attach_adapters(emptied_pool(model, experts_));
}

void Contenders::measure(const Model& model, std::int64_t tokens, std::span<const int> slots, const Traffic& traffic,
                         const std::optional<Aim>& aim) const {
  Row row{.shape = model.shape().name,
          .tokens = tokens,
          .adapters = static_cast<int>(slots.size()),
          .traffic = traffic.name};
  row.error = error_of([&] {
    const Batches batches(model, tokens, slots, traffic);
    std::vector<Timer> timers{checked_timer(model, batches, experts_)};
    row.workspace_bytes = batches.workspace_bytes(experts_);

    // A tile shape that is far slower than the best is timed only once. The replay that checked its output serves for
    // that, if it ran long enough for its start-up not to matter.
    constexpr double kFarBehind = 1.3;
    constexpr double kLongUs = 2000;
    const double estimate = twins_.empty() ? 0 : timers[0]();
    std::vector<std::size_t> close;
    for (const auto& [name, twin] : twins_) {
      double first_us = 0;
      const Timer timer = same_bits_timer(model, batches, twin, &first_us);
      row.tiles.emplace_back(name, first_us > 2 * estimate + kLongUs ? first_us : timer());
      if (row.tiles.back().second > kFarBehind * estimate) continue;
      close.push_back(row.tiles.size() - 1);
      timers.push_back(timer);
    }
    const RateTimers* in_turn = results_.rate_timers;
    if (in_turn != nullptr) timers.insert(timers.end(), {in_turn->byte, in_turn->operation});
    const std::vector<double> times = interleaved_medians(timers, kRounds);
    const Rates rates = in_turn != nullptr ? in_turn->rates(times.end()[-2], times.back()) : results_.report.rates;
    row.floor_us = batches.floor_us(model, rates);
    if (aim) row.target_us = aim->target_us(row.floor_us);
    row.time_us = times[0];
    for (std::size_t i = 0; i < close.size(); ++i) row.tiles[close[i]].second = times[i + 1];
  });
  results_.add(row);
}

}  // namespace moiety::bench
