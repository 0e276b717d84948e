#include "backends/cuda/layout.hpp"

#include <algorithm>
#include <limits>

#include "backends/cuda/plan/plan.hpp"
#include "core/arena.hpp"
#include "core/text.hpp"

namespace moiety::cuda {
namespace {

TensorView take_rows(Arena& arena, DType dtype, Device device, std::int64_t tokens, int top_k, std::int64_t width) {
  const std::int64_t pitch = round_up(width, 8);
  void* data = arena.take<std::byte>(tokens * top_k * pitch * size_of(dtype));
  return {data, dtype, device, 3, {tokens, top_k, width}, {top_k * pitch, pitch, 1}};
}

void take_adapter_lists(Arena& arena, int rows, int strips_per_row, Product& product) {
  product.strips_per_row = strips_per_row;
  product.strips = arena.take<Strip>(std::int64_t{rows} * strips_per_row);
  // One more than is used, so that there is an address even without a pool.
  product.shrunk = arena.take<std::uint16_t>(std::int64_t{rows} * strips_per_row * kStripRanks + 1);
}

// Act-order has room for gate and up in two orders, since only the weights' values tell whether they are.
void take_operand(Arena& arena, const Problem& problem, const Projection& gate, const Projection& other,
                  const Bank& bank, int input_rows, Operand& operand) {
  const bool reorders = gate.quantization.group_index.defined() || other.quantization.group_index.defined();
  if (other.quantized() && reorders) {
    operand.pitch = round_up(other.in(), 2 * kSliceDepth) * (gate.weight.defined() ? 4 : 2);
    operand.rows = arena.take<std::uint8_t>(std::int64_t{bank.rows} * operand.pitch);
  } else if (problem.fp8_activations && other.quantization.format == WeightFormat::kFp8) {
    operand.pitch = round_up(other.in(), 16);
    operand.rows = arena.take<std::uint8_t>(std::int64_t{input_rows} * operand.pitch);
    operand.scale_of_row = arena.take<float>(bank.rows + kMostTileRows);  // a tile reads past its last row
  }
}

// Every batch has them, so that a workspace also serves any shorter one.
LoneMail take_lone_mail(Arena& arena, const Problem& problem, int strips_per_matrix) {
  std::int64_t hidden = 0;
  std::int64_t width = 0;
  for (const ExpertWeights* weights : {&problem.routed, &problem.shared}) {
    if (weights->defined()) hidden = std::max(hidden, weights->hidden()), width = std::max(width, weights->width());
  }
  const std::int64_t pairs = problem.config.top_k + (problem.shared.defined() ? 1 : 0);
  const auto take = [&]<class Value>(PairRows<Value>& rows, std::int64_t values) {
    rows.pitch = static_cast<int>(round_up(values, kLonePartRows));
    rows.values = arena.take<Value>(pairs * rows.pitch);
  };
  LoneMail mail{};
  take(mail.sums[kUpPhase], 2 * width);
  take(mail.shrunk[kUpPhase], std::int64_t{2} * strips_per_matrix * kStripRanks);
  const std::size_t before = arena.used();
  take(mail.activations, width);
  take(mail.sums[kDownPhase], hidden);
  take(mail.shrunk[kDownPhase], std::int64_t{strips_per_matrix} * kStripRanks);
  mail.later_chunks = static_cast<int>((arena.used() - before) / 16);
  return mail;
}

BankBuffers take_bank(Arena& arena, const Problem& problem, const ExpertWeights& weights, std::int64_t tokens,
                      int strips_per_matrix, Bank& bank) {
  bank.token_of_row = arena.take<int>(bank.rows);
  bank.row_of_pair = arena.take<int>(bank.rows);
  if (problem.hooked) bank.pair_of_row = arena.take<int>(bank.rows);

  const auto rows_of = [&](DType dtype, std::int64_t width) {
    return take_rows(arena, dtype, problem.device, tokens, bank.top_k, width);
  };
  BankBuffers buffers;
  if (weights.up.weight.defined()) {
    const int matrices = weights.gated() ? 2 : 1;
    take_adapter_lists(arena, bank.rows, matrices * strips_per_matrix, bank.products[kUpPhase]);
    take_operand(arena, problem, weights.gate, weights.up, bank, bank.rows / bank.top_k,
                 bank.products[kUpPhase].operand);
    if (problem.hooked) buffers.gate_up = rows_of(DType::kF32, matrices * weights.width());
    buffers.activations = rows_of(weights.dtype(), weights.width());
  }
  take_adapter_lists(arena, bank.rows, strips_per_matrix, bank.products[kDownPhase]);
  take_operand(arena, problem, {}, weights.down, bank, bank.rows, bank.products[kDownPhase].operand);
  buffers.outputs = rows_of(problem.hooked ? DType::kF32 : weights.dtype(), weights.hidden());
  return buffers;
}

}  // namespace

Layout lay_out(const Problem& problem, std::int64_t tokens, int top_k, void* workspace) {
  const int strips_per_matrix = problem.max_adapters > 0 ? ceil_div(problem.max_rank, kStripRanks) : 0;
  const int shrinks_per_row = 2 * strips_per_matrix;  // a shrink may take only one strip
  // Rows and list entries are counted in 32 bits. Such a batch would need hundreds of gigabytes in any case.
  const std::int64_t most_tokens = std::numeric_limits<int>::max() / 16 / (top_k + 1);
  if (tokens > most_tokens / ceil_div(shrinks_per_row + 1, 16)) {
    fail(ErrorCode::kUnsupported, "a batch of {} tokens is too long for one call on the GPU: split it", tokens);
  }

  Arena arena(workspace);
  Layout layout{};
  Job& job = layout.job;
  job.tokens = static_cast<int>(tokens);
  job.shrinks_per_row = shrinks_per_row;
  int tiles = 0;
  int shrinks = 0;
  for (int index = 0; index < kBanks; ++index) {
    const ExpertWeights& weights = weights_of(problem, index);
    if (!weights.defined()) continue;
    Bank& bank = job.banks[index];
    bank.experts = static_cast<int>(weights.experts());
    bank.top_k = index == kRouted ? top_k : 1;
    bank.rows = job.tokens * bank.top_k;
    bank.experts_per_block = experts_per_plan_block(bank.experts);
    bank.first_tile = tiles;
    bank.first_shrink = shrinks;
    job.plan.blocks += ceil_div(bank.experts, bank.experts_per_block);
    tiles += bank.experts + bank.rows / kFewestTileRows;
    shrinks += bank.rows * shrinks_per_row;
    if (index == kRouted && problem.config.weight_on_input) bank.weight_of_row = arena.take<float>(bank.rows);
    layout.buffers[index] = take_bank(arena, problem, weights, tokens, strips_per_matrix, bank);
  }

  job.plan.tickets = arena.take<int>(kPhases);
  layout.live_rows = arena.take<int>(1);
  job.plan.summaries = arena.take<PlanBlock>(kMaxPlanBlocks);
  job.plan.tiles = arena.take<Tile>(tiles);
  job.plan.progress = arena.take<Progress>(tiles);
  for (Shrink*& list : job.plan.shrinks) list = arena.take<Shrink>(shrinks);
  layout.lone_mail = take_lone_mail(arena, problem, strips_per_matrix);

  const ExpertWeights& first = problem.routed.defined() ? problem.routed : problem.shared;
  const std::int64_t inputs = first.up.weight.defined() ? first.hidden() : first.width();
  layout.input = take_rows(arena, first.dtype(), problem.device, tokens, 1, inputs).select(1, 0);
  layout.bytes = arena.used();
  return layout;
}

}  // namespace moiety::cuda
