#include "bench/report.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <ostream>

#include "core/text.hpp"

namespace moiety::bench {
namespace {

constexpr const char* kRowColumns = "{:<16} {:>6} {:>8}";
constexpr const char* kCostColumns = "{:<26} {:<16} {:>6}";
constexpr double kTileTolerance = 1.05;

const char* verdict(double time_us, double target_us) { return time_us <= target_us ? "met" : "MISSED"; }

struct Mean {
  int cases = 0;
  double log_sum = 0;

  double value() const { return std::exp(log_sum / cases); }
};

// Of time over floor, for each number of adapters.
std::map<int, Mean> geometric_means(const std::vector<Row>& rows) {
  std::map<int, Mean> means;
  for (const Row& row : rows) {
    if (!row.error.empty()) continue;
    ++means[row.adapters].cases;
    means[row.adapters].log_sum += std::log(row.time_us / row.floor_us);
  }
  return means;
}

// Of time over baseline, for each name. Only in the suite `linear` are the costs of one name alike enough for that.
std::map<std::string, Mean> means_of_costs(const Report& report) {
  std::map<std::string, Mean> means;
  for (const Cost& cost : report.costs) {
    if (report.suite != "linear" || !cost.error.empty()) continue;
    ++means[cost.name].cases;
    means[cost.name].log_sum += std::log(cost.time_us / cost.baseline_us);
  }
  return means;
}

std::string json_string(const std::string& value) {
  std::string result = "\"";
  for (const unsigned char c : value) {
    result += c < ' ' || c == '"' || c == '\\' ? text("\\u{:04x}", int{c}) : std::string(1, static_cast<char>(c));
  }
  return result + '"';
}

std::string json_times(std::initializer_list<std::pair<const char*, double>> times, const std::string& error) {
  std::string result;
  for (const auto& [key, time] : times) {
    result += text(R"(, "{}": {})", key, error.empty() ? text("{:.6g}", time) : "null");
  }
  return error.empty() ? result : result + R"(, "error": )" + json_string(error);
}

template <class Items, class Fields>
std::string json_objects(const Items& items, Fields fields) {
  std::string result;
  for (const auto& item : items) result += (result.empty() ? "\n  {" : ",\n  {") + fields(item) + "}";
  return "[" + result + "]";
}

}  // namespace

bool Report::complete() const {
  const auto measured = [](const auto& entry) { return entry.error.empty(); };
  return std::all_of(rows.begin(), rows.end(), measured) && std::all_of(costs.begin(), costs.end(), measured);
}

std::string line_of(const Row& row) {
  const std::string key = text(kRowColumns, row.shape, row.tokens, row.adapters);
  if (!row.error.empty()) return key + "  FAILED: " + row.traffic + (row.traffic.empty() ? "" : ": ") + row.error;
  std::string line = key + text(" {:>11.1f} {:>11.1f} {:>6.2f}", row.time_us, row.floor_us, row.time_us / row.floor_us);
  if (row.saved_bytes > 0)
    line += text(" {:>11.1f} {:>9.1f}", row.forward_us, static_cast<double>(row.saved_bytes) / 1e6);
  if (!row.traffic.empty()) {
    const bool aims = row.target_us > 0;
    line += text(" {:>11} {:<6}  {}", aims ? text("{:.1f}", row.target_us) : "-",
                 aims ? verdict(row.time_us, row.target_us) : "", row.traffic);
  }
  if (row.tiles.empty()) return line;
  const double best = std::ranges::min(row.tiles, {}, &std::pair<std::string, double>::second).second;
  line +=
      text("\n    {:.3f} times the best tile ({}):", row.time_us / best, verdict(row.time_us, kTileTolerance * best));
  for (const auto& [name, time_us] : row.tiles) line += text("  {} {:.1f}", name, time_us);
  return line;
}

std::string line_of(const Cost& cost) {
  const std::string key = text(kCostColumns, cost.name, cost.shape, cost.tokens > 0 ? text("{}", cost.tokens) : "-");
  if (!cost.error.empty()) return key + "  FAILED: " + cost.error;
  return key + text(" {:>11.1f} {:>11.1f} {:>6.3f} {:>11.1f}  {}", cost.time_us, cost.baseline_us,
                    cost.time_us / cost.baseline_us, cost.target_us, verdict(cost.time_us, cost.target_us));
}

std::string heading_of(const Report& report) {
  const Rates& rates = report.rates;
  const std::string fp8 = text(", and FP8 at {:.4g} ({})", rates.fp8_operations_per_us / 1e6, rates.fp8_source);
  return text("{}, {}: reads {:.1f} GB/s, multiplies at {:.4g} TFLOP/s ({}){}", report.device, report.weights,
              rates.bytes_per_us / 1e3, rates.operations_per_us / 1e6, rates.matrix_source,
              rates.fp8_source.empty() ? "" : fp8);
}

void print_table(const Report& report, std::ostream& out) {
  out << heading_of(report) << "\n\n";
  if (!report.costs.empty()) {
    out << text(kCostColumns, "cost of", "shape", "tokens") << "     time_us baseline_us  ratio   target_us\n";
    for (const Cost& cost : report.costs) out << line_of(cost) << '\n';
    out << '\n';
  }
  const bool has_traffic = std::ranges::any_of(report.rows, [](const Row& row) { return !row.traffic.empty(); });
  if (!report.rows.empty()) {
    out << text(kRowColumns, "shape", "tokens", "adapters") << "     time_us    floor_us  ratio"
        << (report.suite == "training" ? "  forward_us  saved_mb" : "")
        << (has_traffic ? "   target_us         traffic\n" : "\n");
    for (const Row& row : report.rows) out << line_of(row) << '\n';
    out << '\n';
  }
  for (const auto& [name, mean] : means_of_costs(report)) {
    out << text("{}: {:.3f} times the base product (geometric mean of {})\n", name, mean.value(), mean.cases);
  }
  for (const auto& [adapters, mean] : geometric_means(report.rows)) {
    out << text("{} adapters: {:.3f} times the floor (geometric mean of {})\n", adapters, mean.value(), mean.cases);
  }
  if (!report.complete()) out << "Some cases FAILED, and are in no mean.\n";
  out.flush();
}

void print_json(const Report& report, std::ostream& out) {
  const auto case_of = [&](const auto& entry) {
    return text(R"("shape": {}, "weights": {}, "tokens": {})", json_string(entry.shape), json_string(report.weights),
                entry.tokens);
  };
  const std::string rows = json_objects(report.rows, [&](const Row& row) {
    std::string fields = text(R"({}, "adapters": {})", case_of(row), row.adapters);
    if (!row.traffic.empty()) fields += R"(, "traffic": )" + json_string(row.traffic);
    if (row.workspace_bytes > 0) fields += text(R"(, "workspace_bytes": {})", row.workspace_bytes);
    if (row.saved_bytes > 0) {
      fields += text(R"(, "saved_bytes": {}, "forward_us": {:.6g})", row.saved_bytes, row.forward_us);
    }
    if (row.target_us > 0) fields += text(R"(, "target_us": {:.6g})", row.target_us);
    if (!row.tiles.empty() && row.error.empty()) {
      fields += R"(, "tiles": )" + json_objects(row.tiles, [](const auto& tile) {
                  return text(R"("name": {}, "time_us": {:.6g})", json_string(tile.first), tile.second);
                });
    }
    return fields + json_times({{"time_us", row.time_us}, {"floor_us", row.floor_us}}, row.error);
  });
  const std::string costs = json_objects(report.costs, [&](const Cost& cost) {
    return text(R"("name": {}, {})", json_string(cost.name), case_of(cost)) +
           json_times({{"time_us", cost.time_us}, {"baseline_us", cost.baseline_us}, {"target_us", cost.target_us}},
                      cost.error);
  });
  const std::string means = json_objects(geometric_means(report.rows), [](const std::pair<const int, Mean>& entry) {
    return text(R"("adapters": {}, "cases": {}, "time_over_floor": {:.6g})", entry.first, entry.second.cases,
                entry.second.value());
  });
  const std::string cost_means = json_objects(means_of_costs(report), [](const auto& entry) {
    return text(R"("name": {}, "cases": {}, "time_over_baseline": {:.6g})", json_string(entry.first),
                entry.second.cases, entry.second.value());
  });
  out << text(R"({{"suite": {}, "weights": {}, "backend": {},)", json_string(report.suite), json_string(report.weights),
              json_string(report.backend));
  out << text(R"( "device": {}, "read_gb_per_s": {:.6g}, "matrix_tflop_per_s": {:.6g}, "matrix_source": {},)",
              json_string(report.device), report.rates.bytes_per_us / 1e3, report.rates.operations_per_us / 1e6,
              json_string(report.rates.matrix_source));
  if (!report.rates.fp8_source.empty()) {
    out << text(R"( "fp8_tflop_per_s": {:.6g}, "fp8_source": {},)", report.rates.fp8_operations_per_us / 1e6,
                json_string(report.rates.fp8_source));
  }
  out << "\n \"rows\": " << rows << ",\n \"costs\": " << costs
      << ",\n \"geometric_means\": " << (report.rows.empty() ? cost_means : means) << "}" << std::endl;
}

}  // namespace moiety::bench
