// Collects one check's wrong values, and says where they lie: which tokens, columns, experts and adapters.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "properties/sample.hpp"

namespace moiety::test {

class Verdict {
 public:
  explicit Verdict(std::string check) : check_(std::move(check)) {}

  /// `bounds` holds the greatest error of each value; without it, bits must be equal. NaN is always wrong.
  void compare(std::int64_t position, const Token& token, const std::vector<float>& actual,
               const std::vector<float>& expected, const std::vector<double>& bounds = {});
  /// Empty if every value was right.
  std::string report() const;

 private:
  struct Tally {
    int wrong = 0;
    int all = 0;
  };
  static std::string describe(const std::map<std::int64_t, Tally>& tallies);

  std::string check_;
  int compared_ = 0;
  std::set<std::int64_t> positions_;
  std::set<std::int64_t> columns_;
  std::map<std::int64_t, Tally> experts_;
  std::map<std::int64_t, Tally> adapters_;
  std::string examples_;
};

}  // namespace moiety::test
