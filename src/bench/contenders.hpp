// The experts under test, and where asked their twins that are forced to each tile shape.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "bench/suites.hpp"

namespace moiety::bench {

/// Layers that are made while it lives use this tile shape, or choose their own if it is empty.
class ForcedTile {
 public:
  explicit ForcedTile(const std::string& name);
  ForcedTile(const ForcedTile&) = delete;
  ForcedTile& operator=(const ForcedTile&) = delete;
  ~ForcedTile();

 private:
  std::optional<std::string> before_;
};

class Contenders {
 public:
  Contenders(const Model& model, Results& results, std::size_t max_workspace_bytes = 0);

  /// Puts adapter i of `model`, which has the same weights, into slot i. Returns the slots.
  std::vector<int> load_adapters(const Model& model);
  /// The same, without copies: see Model::attach_adapters. The model must outlive their use.
  std::vector<int> attach_adapters(const Model& model);
  /// Checks and times batches of `model`, and adds a row.
  void measure(const Model& model, std::int64_t tokens, std::span<const int> slots, const Traffic& traffic = {},
               const std::optional<Aim>& aim = {}) const;

 private:
  Results& results_;
  Experts experts_;
  std::vector<std::pair<std::string, Experts>> twins_;
};

}  // namespace moiety::bench
