// What was measured, and how it is printed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <utility>
#include <vector>

#include "bench/floor.hpp"

namespace moiety::bench {

/// A time against the hardware's floor.
struct Row {
  std::string shape;
  std::int64_t tokens = 0;
  int adapters = 0;
  double time_us = 0;
  double floor_us = 0;
  std::string error;                                  ///< why there are no times
  std::string traffic;                                ///< empty for that of the standard suite
  double target_us = 0;                               ///< 0 for none
  std::vector<std::pair<std::string, double>> tiles;  ///< the time with each tile shape forced
  std::size_t workspace_bytes = 0;
  double forward_us = 0;        ///< these two in the suite `training`: the forward's part of `time_us`
  std::size_t saved_bytes = 0;  ///< and what is held between the passes
};

/// A time with a feature against the time without it.
struct Cost {
  std::string name;
  std::string shape;
  std::int64_t tokens = 0;  ///< 0 where no batch is timed
  double time_us = 0;
  double baseline_us = 0;
  double target_us = 0;
  std::string error;
};

struct Report {
  std::string device;
  std::string weights;
  Rates rates;
  std::vector<Row> rows;
  std::vector<Cost> costs;
  std::string suite;
  std::string backend;  ///< as it was asked for

  bool complete() const;
};

/// One line of the table each.
std::string line_of(const Row& row);
std::string line_of(const Cost& cost);
std::string heading_of(const Report& report);

void print_table(const Report& report, std::ostream& out);
void print_json(const Report& report, std::ostream& out);

}  // namespace moiety::bench
