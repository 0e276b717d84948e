#include "backends/cpu/lora.hpp"

#include "backends/cpu/isa.hpp"
#include "core/threads.hpp"

namespace moiety::cpu {

void add_low_rank(const Multiplier& multiplier, const LowRank& update, const Row& input, float weight,
                  const Row& values) {
  const int rank = update.rank();
  if (rank == 0) return;
  // One operand serves each piece of the input in turn, and then the shrunk values.
  constexpr std::int64_t kDepth = kMaxRank;
  alignas(Arena::kAlignment) std::byte memory[kDepth * sizeof(float) + Arena::kAlignment];
  Arena arena(memory);
  const Operands operands(arena, multiplier, 1, kDepth);
  const std::byte* operand = operands[0];

  Sums shrunk[kMaxRank / kPanelWidth];
  std::fill_n(shrunk, ceil_div(rank, kPanelWidth), Sums{});
  for (std::int64_t first = 0; first < input.size(); first += kDepth) {
    const Matrix a = update.a(first, std::min(kDepth, input.size() - first));
    for (std::int64_t column = 0; column < a.depth; column += kPanelWidth) {
      Sums sums = input.read(first + column);
      operands.set(0, column, a.depth, sums);
    }
    for (int row = 0; row < rank; row += kPanelWidth) {
      multiplier.multiply(a.panel(row), {&operand, 1}, &shrunk[row / kPanelWidth]);
    }
  }
  for (int row = 0; row < rank; row += kPanelWidth) operands.set(0, row, rank, shrunk[row / kPanelWidth]);

  const Matrix b = update.b(values.size());
  for (std::int64_t column = 0; column < values.size(); column += kPanelWidth) {
    Sums term{};
    multiplier.expand(b.panel(column), {&operand, 1}, &term);
    Sums sums = values.read(column);
    add(sums, term, weight * update.scale());
    values.write(column, sums);
  }
}

void add_lora(const Kernels& kernels, const LoraUpdate& update) {
  const Multiplier& multiplier = exact_multiplier(kernels, update.factor_dtype);
  const std::int64_t top_k = update.values.shape[1];
  parallel_for(update.threads, update.values.shape[0] * top_k, [&](std::int64_t pair) {
    const std::int64_t token = pair / top_k;
    const int choice = static_cast<int>(pair % top_k);
    const int expert = update.experts.ids ? update.experts.expert_of(token, choice) : 0;
    if (expert < 0) return;
    add_low_rank(multiplier, {update.factors, update.factor_dtype, update.slots, update.slots.slot_of(token), expert},
                 {update.input, token, choice}, update.input_weights ? update.input_weights.value(token, choice) : 1,
                 {update.values, token, choice});
  });
}

}  // namespace moiety::cpu
