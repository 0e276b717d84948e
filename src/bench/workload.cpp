#include "bench/workload.hpp"

#include <algorithm>
#include <cmath>

#include "bench/quantized.hpp"
#include "core/text.hpp"

namespace moiety::bench {

// Few tokens hit few experts, and need many batches for a fair mean. Long batches must keep a GPU's runs short.
std::int64_t batches_for(Device device, std::int64_t tokens) {
  if (device.kind == DeviceKind::kCpu) return std::max<std::int64_t>(8 / tokens, 1);
  return tokens >= 1024 ? 2 : std::max<std::int64_t>(32 / tokens, 4);
}

void require_bytes(const Machine& machine, const std::string& what, double bytes) {
  const auto free = static_cast<double>(machine.free_bytes());
  if (bytes <= free) return;
  fail(ErrorCode::kOutOfMemory,
       "{}: about {:.1f} GB are needed, and {} has {:.1f} GB free: choose other shapes or fewer tokens", what,
       bytes / 1e9, machine.device().name(), free / 1e9);
}

Model::Model(const Machine& machine, const Shape& shape, const WeightKind& kind)
    : machine_(machine), shape_(shape), kind_(kind) {
  if (kind.quantized()) {
    weights_.gate = random_quantized(machine, kind, shape.experts, shape.width, shape.hidden, memory_);
    weights_.up = random_quantized(machine, kind, shape.experts, shape.width, shape.hidden, memory_);
    weights_.down = random_quantized(machine, kind, shape.experts, shape.hidden, shape.width, memory_);
  } else {
    const TensorView gate_up = random_matrices(shape.experts, 2 * shape.width, shape.hidden, 1);
    weights_.gate.weight = gate_up.slice(1, 0, shape.width);
    weights_.up.weight = gate_up.slice(1, shape.width, shape.width);
    weights_.down.weight = random_matrices(shape.experts, shape.hidden, shape.width, 1);
  }
  draw_adapters(std::vector<AdapterForm>(kAdapters));
  synchronize(machine.device(), machine.stream());
}

Model Model::with_adapters(const std::vector<AdapterForm>& forms) const {
  double values = 0;
  for (const AdapterForm& form : forms) values += static_cast<double>(shape_.experts) * shape_.factor_values(form.rank);
  require_bytes(machine_, text("{} adapters", forms.size()), values * size_of(kind_.dtype));
  Model model = *this;
  model.draw_adapters(forms);
  return model;
}

Model Model::with_act_order() const {
  Model model = *this;
  ExpertWeights& weights = model.weights_;
  weights.up.quantization.group_index = model.memory_.emplace_back(random_group_index(machine_, weights.up, 1));
  weights.gate.quantization.group_index = weights.up.quantization.group_index;
  weights.down.quantization.group_index = model.memory_.emplace_back(random_group_index(machine_, weights.down, 2));
  synchronize(machine_.device(), machine_.stream());
  return model;
}

void Model::draw_adapters(const std::vector<AdapterForm>& forms) {
  forms_ = forms;
  adapters_.assign(forms.size(), {});
  // Neighbours of one form are drawn together: a GPU takes longer to allocate a factor than to fill it.
  for (std::int64_t first = 0, end = 0; first < std::ssize(forms); first = end) {
    const AdapterForm form = forms[first];
    while (end < std::ssize(forms) && forms[end] == form) ++end;
    for (const Target target : {Target::kGate, Target::kUp, Target::kDown}) {
      const bool down = target == Target::kDown;
      const std::int64_t a_count = form.shared_outer && !down ? 1 : shape_.experts;
      const std::int64_t b_count = form.shared_outer && down ? 1 : shape_.experts;
      const TensorView a = random_matrices((end - first) * a_count, form.rank, down ? shape_.width : shape_.hidden, 1);
      const TensorView b =
          random_matrices((end - first) * b_count, down ? shape_.hidden : shape_.width, form.rank, 0.3F);
      for (std::int64_t i = 0; i < end - first; ++i) {
        adapters_[first + i][target] = {a.slice(0, i * a_count, a_count), b.slice(0, i * b_count, b_count), 2};
      }
    }
  }
}

TensorView Model::random_matrices(std::int64_t count, std::int64_t rows, std::int64_t columns, float gain) {
  const float deviation = gain / std::sqrt(static_cast<float>(columns));
  memory_.push_back(machine_.random(kind_.dtype, {count, rows, columns}, deviation, memory_.size()));
  return memory_.back();
}

void Model::require_memory(const Machine& machine, const Shape& shape, const WeightKind& kind, std::int64_t tokens) {
  const double factors = shape.experts * 2 * kAdapters * shape.factor_values();
  const double inputs_and_outputs = 2.0 * batches_for(machine.device(), tokens) * tokens * shape.hidden;
  const double workspace = 2.0 * tokens * shape.top_k * (shape.hidden + shape.width);  // an estimate
  // Two sets of batches take turns.
  const double needed =
      shape.experts * shape.expert_bytes(kind) + (factors + 2 * (inputs_and_outputs + workspace)) * size_of(kind.dtype);
  require_bytes(machine,
                text("shape {} in {} at {} tokens", shape.name,
                     kind.quantized() ? name_of(kind.format) : name_of(kind.dtype), tokens),
                needed);
}

Options Model::options(int slots) const {
  return {.backend = machine_.backend,
          .threads = machine_.threads(),
          .max_adapters = slots,
          .fp8_activations = kind_.fp8_activations};
}

Experts Model::experts(int slots) const { return Experts(config(), weights_, {}, options(slots)); }

std::vector<int> Model::load_adapters(AdapterPool& pool) const {
  std::vector<int> slots;
  for (const Adapter& adapter : adapters_) slots.push_back(pool.load(adapter, machine_.stream()));
  return slots;
}

std::vector<int> Model::attach_adapters(AdapterPool& pool) const {
  constexpr std::int64_t kRowMultiple = 8;  // a pool pads rows to it
  std::vector<int> slots;
  for (int slot = 0; slot < std::ssize(adapters_); ++slot) {
    if ((forms_[slot].rank | shape_.hidden | shape_.width) % kRowMultiple == 0) {
      pool.attach(slot, adapters_[slot], machine_.stream());
    } else {
      pool.replace(slot, adapters_[slot], machine_.stream());
    }
    slots.push_back(slot);
  }
  return slots;
}

}  // namespace moiety::bench
