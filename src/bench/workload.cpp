#include "bench/workload.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "bench/quantized.hpp"
#include "core/text.hpp"

namespace moiety::bench {
namespace {

constexpr std::uint64_t kInputSeed = 1000;  // above those of a model's tensors

// Few tokens hit few experts, and need many batches for a fair mean. Long batches must keep a GPU's runs short.
std::int64_t batches_for(Device device, std::int64_t tokens) {
  if (device.kind == DeviceKind::kCpu) return std::max<std::int64_t>(8 / tokens, 1);
  return tokens >= 1024 ? 2 : std::max<std::int64_t>(32 / tokens, 4);
}

template <class T>
Tensor upload(const Machine& machine, const std::vector<T>& values, DType dtype,
              std::initializer_list<std::int64_t> shape) {
  Tensor tensor(dtype, machine.device(), shape);
  copy(tensor, TensorView::contiguous(values.data(), dtype, {}, shape), machine.stream());
  return tensor;
}

}  // namespace

Model::Model(const Machine& machine, const Shape& shape, const WeightKind& kind)
    : machine_(machine), shape_(shape), kind_(kind), adapters_(kAdapters) {
  const DType dtype = kind.dtype;
  if (kind.quantized()) {
    weights_.gate = random_quantized(machine, kind, shape.experts, shape.width, shape.hidden, memory_);
    weights_.up = random_quantized(machine, kind, shape.experts, shape.width, shape.hidden, memory_);
    weights_.down = random_quantized(machine, kind, shape.experts, shape.hidden, shape.width, memory_);
  } else {
    const TensorView gate_up = random_matrices(dtype, 2 * shape.width, shape.hidden, 1);
    weights_.gate.weight = gate_up.slice(1, 0, shape.width);
    weights_.up.weight = gate_up.slice(1, shape.width, shape.width);
    weights_.down.weight = random_matrices(dtype, shape.hidden, shape.width, 1);
  }
  const auto random_lora = [&](std::int64_t rows, std::int64_t columns) {
    return Lora{random_matrices(dtype, kRank, columns, 1), random_matrices(dtype, rows, kRank, 0.3F), 2};
  };
  for (Adapter& adapter : adapters_) {
    adapter[Target::kGate] = random_lora(shape.width, shape.hidden);
    adapter[Target::kUp] = random_lora(shape.width, shape.hidden);
    adapter[Target::kDown] = random_lora(shape.hidden, shape.width);
  }
  // Last, so that the other tensors have the seeds that they have without it.
  if (kind.act_order) {
    weights_.up.quantization.group_index = memory_.emplace_back(random_group_index(machine, weights_.up, 1));
    weights_.gate.quantization.group_index = weights_.up.quantization.group_index;
    weights_.down.quantization.group_index = memory_.emplace_back(random_group_index(machine, weights_.down, 2));
  }
  synchronize(machine.device(), machine.stream());
}

TensorView Model::random_matrices(DType dtype, std::int64_t rows, std::int64_t columns, float gain) {
  const float deviation = gain / std::sqrt(static_cast<float>(columns));
  memory_.push_back(machine_.random(dtype, {shape_.experts, rows, columns}, deviation, memory_.size()));
  return memory_.back();
}

void Model::require_memory(const Machine& machine, const Shape& shape, const WeightKind& kind, std::int64_t tokens) {
  const double factors = shape.experts * 2 * kAdapters * shape.factor_values();
  const double inputs_and_outputs = 2.0 * batches_for(machine.device(), tokens) * tokens * shape.hidden;
  const double workspace = 2.0 * tokens * shape.top_k * (shape.hidden + shape.width);  // an estimate
  // Two sets of batches take turns.
  const double needed =
      shape.experts * shape.expert_bytes(kind) + (factors + 2 * (inputs_and_outputs + workspace)) * size_of(kind.dtype);
  const auto free = static_cast<double>(machine.free_bytes());
  if (needed > free) {
    fail(ErrorCode::kOutOfMemory,
         "shape {} in {} at {} tokens needs about {:.1f} GB, and {} has {:.1f} GB free: choose other shapes or fewer "
         "tokens",
         shape.name, kind.quantized() ? name_of(kind.format) : name_of(kind.dtype), tokens, needed / 1e9,
         machine.device().name(), free / 1e9);
  }
}

Options Model::options(int slots) const {
  return {.threads = machine_.threads(), .max_adapters = slots, .fp8_activations = kind_.fp8_activations};
}

Experts Model::experts(int slots) const { return Experts(config(), weights_, {}, options(slots)); }

std::vector<int> Model::load_adapters(AdapterPool& pool) const {
  std::vector<int> slots;
  for (const Adapter& adapter : adapters_) slots.push_back(pool.load(adapter, machine_.stream()));
  return slots;
}

Batches::Batches(const Model& model, std::int64_t tokens, std::span<const int> slots)
    : count(batches_for(model.machine().device(), tokens)), tokens(tokens), adapters(count * tokens, -1) {
  const Machine& machine = model.machine();
  const Shape& shape = model.shape();
  input = machine.random(model.dtype(), {count, tokens, shape.hidden}, 1, kInputSeed);
  output = Tensor(model.dtype(), machine.device(), {count, tokens, shape.hidden});

  std::mt19937 random(tokens);
  std::vector<std::int32_t> order(shape.experts);
  std::iota(order.begin(), order.end(), 0);
  std::vector<std::int32_t> chosen;
  std::vector<float> scores;
  for (std::int64_t token = 0; token < count * tokens; ++token) {
    for (std::int64_t j = 0; j < shape.top_k; ++j) {
      std::swap(order[j], order[j + random() % (shape.experts - j)]);
      chosen.push_back(order[j]);
      scores.push_back(static_cast<float>(50 + random() % 100) / static_cast<float>(100 * shape.top_k));
    }
  }
  expert_ids = upload(machine, chosen, DType::kI32, {count, tokens, shape.top_k});
  weights = upload(machine, scores, DType::kF32, {count, tokens, shape.top_k});

  if (slots.empty()) return;
  std::vector<std::int32_t> slot_of_token;
  for (std::int32_t& adapter : adapters) {
    const auto drawn = static_cast<std::int32_t>(random() % slots.size());
    slot_of_token.push_back(slots[drawn]);
    if (slots[drawn] >= 0) adapter = drawn;
  }
  slot_ids = upload(machine, slot_of_token, DType::kI32, {count, tokens});
}

Batch Batches::operator[](std::int64_t index) const {
  const auto part = [index](const TensorView& all) { return all.defined() ? all.select(0, index) : all; };
  return {.input = part(input),
          .routing = {part(expert_ids), part(weights)},
          .adapters = {.ids = part(slot_ids)},
          .output = part(output)};
}

double Batches::floor_us(const Model& model, const Rates& rates) const {
  double sum = 0;
  for (std::int64_t index = 0; index < count; ++index) {
    const auto experts = download<std::int32_t>((*this)[index].routing.ids, model.machine().stream());
    sum += bench::floor_us(model.shape(), model.kind(), rates, experts,
                           std::span(adapters).subspan(index * tokens, tokens));
  }
  return sum / static_cast<double>(count);
}

}  // namespace moiety::bench
