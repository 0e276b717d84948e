// A's gradient is [rank, in] and the transpose of B's is [rank, out]. So both are a product whose tokens are the LoRA
// ranks, and whose matrix has a row for each pair.
#include "backends/cpu/backward/factor_gradients.hpp"

#include <cstring>
#include <utility>

namespace moiety::cpu {
namespace {

constexpr int kFactorsOfSet = 6;
// A task takes the same columns of so many experts, as PEFT's layout of B has the experts side by side.
constexpr int kExpertsInTask = 32;

// One factor's gradient, and the sums that make it.
struct Factor {
  TensorView view;  // [E or 1, rank, columns]
  bool is_b = false;
  const BackwardProduct* product = nullptr;
  const BackwardProduct* also = nullptr;  // for an A that gate and up share
};

Factor factor_at(const FactorGradients& all, const ExpertGradients& wanted, int index) {
  const std::pair<const Lora&, const BackwardProduct&> targets[] = {
      {wanted.gate, all.gate}, {wanted.up, all.up}, {wanted.down, all.down}};
  const auto& [lora, product] = targets[index / 2];
  if (index % 2 == 1) return {lora.b.defined() ? lora.b.transpose(1, 2) : lora.b, true, &product};
  if (&product == &all.down || wanted.gate.a != wanted.up.a) return {lora.a, false, &product};
  return &product == &all.up ? Factor{lora.a, false, &all.up, &all.gate} : Factor{};
}

// Part of one matrix of a gradient.
struct Part {
  int slot;
  int expert;  // of the view
  int first_rank;
  int ranks;  // up to kPanelWidth
  Columns columns;
};

// Collects pairs, and multiplies whenever it has a block of them.
class PairSum {
 public:
  PairSum(const FactorGradients& all, const Worker& worker, const PairOperands& narrow, const PairOperands& wide,
          const Part& part, BlockSums* sums)
      : size_(all.operand_size), worker_(worker), narrow_(narrow), wide_(wide), part_(part), sums_(sums) {}

  void add(const Pair& pair) {
    const std::byte* values = narrow_[pair] + part_.first_rank * size_;
    size_ == sizeof(float) ? transpose<sizeof(float)>(values) : transpose<sizeof(std::uint16_t)>(values);
    rows_[count_++] = wide_[pair];
    if (count_ == kStagedRows) flush();
  }

  void flush() {
    if (count_ == 0) return;
    const std::byte* operands[kPanelWidth];
    for (int rank = 0; rank < part_.ranks; ++rank) {
      std::memset(by_rank_[rank] + count_ * size_, 0, (round_up(count_, kPanelWidth) - count_) * size_);
      operands[rank] = by_rank_[rank];
    }
    worker_.add(Inputs{rows_, std::exchange(count_, 0)}, part_.columns, {operands, part_.ranks}, sums_);
  }

 private:
  template <std::ptrdiff_t kSize>
  void transpose(const std::byte* values) {
    std::byte* to = by_rank_[0] + count_ * kSize;
    for (int rank = 0, ranks = part_.ranks; rank < ranks; ++rank) {
      std::memcpy(to + rank * sizeof(by_rank_[0]), values + rank * kSize, kSize);
    }
  }

  std::ptrdiff_t size_;
  const Worker& worker_;
  const PairOperands& narrow_;
  const PairOperands& wide_;
  Part part_;
  BlockSums* sums_;
  int count_ = 0;
  const std::byte* rows_[kStagedRows];
  alignas(kCacheLine) std::byte by_rank_[kPanelWidth][kStagedRows * sizeof(float) + kCacheLine];
};

// Returns whether any pair has added to the sums.
bool add_pairs(const FactorGradients& all, const Worker& worker, const Factor& factor, const BackwardProduct& product,
               Part part, BlockSums* sums) {
  const int read = all.slots.rank_of(part.slot, product.factors[part.slot].rank);
  part.ranks = std::min(part.ranks, read - part.first_rank);
  if (part.ranks <= 0) return false;
  PairSum sum(all, worker, factor.is_b ? product.shrunk : product.shrunk_gradient,
              factor.is_b ? product.output_gradient : product.input, part, sums);
  const auto key_of = [](const Pair& pair) { return std::pair(pair.expert, pair.slot); };
  bool any = false;
  for (int expert = part.expert; expert < (factor.view.shape[0] == 1 ? all.experts : part.expert + 1); ++expert) {
    for (const Pair& pair : std::ranges::equal_range(all.pairs, std::pair(expert, part.slot), {}, key_of)) {
      sum.add(pair);
      any = true;
    }
  }
  sum.flush();
  return any;
}

void store(const Factor& factor, const Part& part, const BlockSums* sums, bool accumulates) {
  const auto put = [&](const Row& row, std::int64_t column, const Sums& values) {
    if (!accumulates) return row.write(column, values);
    Sums total = row.read(column);
    add(total, values);
    row.write(column, total);
  };
  if (!factor.is_b) {
    for (int rank = 0; rank < part.ranks; ++rank) {
      const Row row(factor.view, part.expert, part.first_rank + rank);
      for (int panel = 0; panel < part.columns.panels(); ++panel) {
        put(row, part.columns.of_panel(panel), sums[rank].panels[panel]);
      }
    }
    return;
  }
  const TensorView b = factor.view.transpose(1, 2);
  Sums values{};
  for (int i = 0; i < part.columns.count; ++i) {
    for (int rank = 0; rank < part.ranks; ++rank) {
      values.values[rank] = sums[rank].panels[i / kPanelWidth].values[i % kPanelWidth];
    }
    put(Row(b, part.expert, part.columns.first + i), part.first_rank, values);
  }
}

void write_part(const FactorGradients& all, const Worker& worker, const Factor& factor, const Part& part) {
  BlockSums* sums = worker.start(part.ranks, part.columns);
  bool any = add_pairs(all, worker, factor, *factor.product, part, sums);
  if (factor.also != nullptr) any |= add_pairs(all, worker, factor, *factor.also, part, sums);
  if (any || !all.accumulates) store(factor, part, sums, all.accumulates);
}

}  // namespace

void FactorGradients::write(std::span<const SlotGradients> wanted, ExpertGradients SlotGradients::*set) const {
  // Every factor has as many tasks as the largest needs.
  const std::int64_t blocks = workers.blocks(std::max(down.weights.inputs, down.weights.outputs));
  const std::int64_t groups = ceil_div(experts, kExpertsInTask);
  const std::int64_t tasks = std::ssize(wanted) * kFactorsOfSet * groups * blocks;
  workers.for_each(tasks, 1, [&](const Worker& worker, std::int64_t task) {
    const std::int64_t block = task % blocks;
    const std::int64_t first_expert = task / blocks % groups * kExpertsInTask;
    const std::int64_t index = task / blocks / groups;
    const SlotGradients& of_slot = wanted[index / kFactorsOfSet];
    const Factor factor = factor_at(*this, of_slot.*set, static_cast<int>(index % kFactorsOfSet));
    const auto& shape = factor.view.shape;
    if (!factor.view.defined() || block >= workers.blocks(shape[2])) return;
    for (auto expert = first_expert; expert < std::min(shape[0], first_expert + kExpertsInTask); ++expert) {
      for (int rank = 0; rank < shape[1]; rank += kPanelWidth) {
        write_part(*this, worker, factor,
                   {of_slot.slot, static_cast<int>(expert), rank, panel_width(rank, shape[1]),
                    workers.block(block, shape[2])});
      }
    }
  });
}

}  // namespace moiety::cpu
