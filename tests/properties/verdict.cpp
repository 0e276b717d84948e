#include "properties/verdict.hpp"

#include <cmath>

#include "core/numeric.hpp"
#include "core/text.hpp"

namespace moiety::test {
namespace {

// Reports stay short, since only the end of a long log may be kept.
constexpr int kExamples = 2;
constexpr std::size_t kListLength = 100;

std::string cut(const std::string& list) {
  return list.size() > kListLength ? list.substr(0, kListLength) + "..." : list;
}

// " 0-3 8 10-11"
std::string as_ranges(const std::set<std::int64_t>& values) {
  std::string ranges;
  for (const std::int64_t value : values) {
    if (!values.contains(value - 1)) {
      ranges += text(" {}", value);
    } else if (!values.contains(value + 1)) {
      ranges += text("-{}", value);
    }
  }
  return cut(ranges);
}

std::string listed(const std::vector<std::int64_t>& values) {
  std::string list;
  for (const std::int64_t value : values) list += text(" {}", value);
  return cut(list);
}

}  // namespace

void Verdict::compare(std::int64_t position, const Token& token, const std::vector<float>& actual,
                      const std::vector<float>& expected, const std::vector<double>& bounds) {
  std::set<std::int64_t> wrong;
  std::size_t worst = 0;
  double worst_error = -1;
  int nans = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double error = std::abs(double{actual[i]} - expected[i]);
    const bool same = bits_as<std::uint32_t>(actual[i]) == bits_as<std::uint32_t>(expected[i]) && !std::isnan(error);
    if (bounds.empty() ? same : error <= bounds[i]) continue;
    wrong.insert(static_cast<std::int64_t>(i));
    nans += std::isnan(error);
    if (worst_error < 0 || error > worst_error) {
      worst = i;
      worst_error = std::isnan(error) ? 0 : error;
    }
  }

  ++compared_;
  const auto count = [&](Tally& tally) { tally = {tally.wrong + !wrong.empty(), tally.all + 1}; };
  count(adapters_[token.adapter]);
  for (const std::int64_t expert : token.experts) count(experts_[expert]);
  if (wrong.empty()) return;
  if (positions_.size() < kExamples) {
    examples_ +=
        text("    token {} (adapter {}, experts{}): {} of {} wrong, {} NaN; column {} is {} for {} +- {:.2g}\n",
             position, token.adapter, listed(token.experts), wrong.size(), expected.size(), nans, worst, actual[worst],
             expected[worst], bounds.empty() ? 0 : bounds[worst]);
  }
  positions_.insert(position);
  columns_.merge(wrong);
}

std::string Verdict::describe(const std::map<std::int64_t, Tally>& tallies) {
  std::string list;
  for (const auto& [id, tally] : tallies) list += text(" {}:{}/{}", id, tally.wrong, tally.all);
  return cut(list);
}

std::string Verdict::report() const {
  if (positions_.empty()) return {};
  return text("  {}: {} of {} tokens are wrong:{}\n    columns{}\n    by adapter{}; by expert{}\n{}", check_,
              positions_.size(), compared_, as_ranges(positions_), as_ranges(columns_), describe(adapters_),
              describe(experts_), examples_);
}

}  // namespace moiety::test
