#include "bench/batches.hpp"

#include <algorithm>
#include <numeric>

#include "core/text.hpp"

namespace moiety::bench {
namespace {

constexpr std::uint64_t kInputSeed = 1000;  // above those of a model's tensors
constexpr std::int64_t kMeanRequestTokens = 256;

template <class T>
Tensor upload(const Machine& machine, const std::vector<T>& values, DType dtype,
              std::initializer_list<std::int64_t> shape) {
  Tensor tensor(dtype, machine.device(), shape);
  copy(tensor, TensorView::contiguous(values.data(), dtype, {}, shape), machine.stream());
  return tensor;
}

}  // namespace

Batches::Batches(const Model& model, std::int64_t asked_tokens, std::span<const int> slots, const Traffic& traffic)
    : count(batches_for(model.machine().device(), asked_tokens)),
      tokens(traffic.slab_rows > 0 ? model.shape().experts * traffic.slab_rows : asked_tokens),
      adapters(count * tokens, -1) {
  const Machine& machine = model.machine();
  const Shape& shape = model.shape();
  require_bytes(machine, text("{} batches of {} rows", count, tokens),
                3.0 * static_cast<double>(count * tokens * shape.hidden * size_of(model.dtype())));
  input = machine.random(model.dtype(), {count, tokens, shape.hidden}, 1, kInputSeed);
  output = Tensor(model.dtype(), machine.device(), {count, tokens, shape.hidden});

  std::mt19937 random(asked_tokens);
  if (traffic.slab_rows > 0) {
    slab_pairs_ = asked_tokens * shape.top_k;
    draw_slabs(model, traffic.slab_rows, random);
    if (traffic.fp8_input) make_input_fp8(model);
  } else {
    draw_routes(model, traffic.routes, random);
  }
  if (!slots.empty()) draw_adapters(machine, slots, traffic.by_request, random);
}

void Batches::draw_routes(const Model& model, Traffic::Routes routes, std::mt19937& random) {
  const Shape& shape = model.shape();
  std::vector<std::int32_t> order(shape.experts);
  std::iota(order.begin(), order.end(), 0);
  std::discrete_distribution<int> zipf(shape.experts, 0, static_cast<double>(shape.experts),
                                       [](double n) { return 1 / (n + 0.5); });
  std::vector<std::int32_t> chosen;
  std::vector<float> scores;
  for (std::int64_t token = 0; token < count * tokens; ++token) {
    if (routes != Traffic::kUniform && token % tokens == 0) std::ranges::shuffle(order, random);
    for (std::int64_t j = 0; j < shape.top_k; ++j) {
      if (routes == Traffic::kUniform) std::swap(order[j], order[j + random() % (shape.experts - j)]);
      std::int32_t expert = order[j];
      if (routes == Traffic::kZipf) {
        do expert = order[zipf(random)];
        while (std::find(chosen.end() - j, chosen.end(), expert) != chosen.end());
      }
      chosen.push_back(expert);
      scores.push_back(static_cast<float>(50 + random() % 100) / static_cast<float>(100 * shape.top_k));
    }
  }
  expert_ids = upload(model.machine(), chosen, DType::kI32, {count, tokens, shape.top_k});
  weights = upload(model.machine(), scores, DType::kF32, {count, tokens, shape.top_k});
  for (std::int64_t index = 0; index < count; ++index) live.push_back({index * tokens, tokens});
}

void Batches::draw_slabs(const Model& model, std::int64_t slab_rows, std::mt19937& random) {
  const std::int64_t experts = model.shape().experts;
  std::vector<std::int32_t> counts(count * experts);
  for (std::int64_t pair = 0; pair < count * slab_pairs_; ++pair) {
    std::int32_t& rows = counts[pair / slab_pairs_ * experts + random() % experts];
    if (rows < slab_rows) ++rows;
  }
  std::vector<std::int32_t> chosen(count * tokens, -1);
  for (std::int64_t slab = 0; slab < count * experts; ++slab) {
    std::fill_n(chosen.begin() + slab * slab_rows, counts[slab], slab % experts);
    if (counts[slab] > 0) live.push_back({slab * slab_rows, counts[slab]});
  }
  slab_counts_ = upload(model.machine(), counts, DType::kI32, {count, experts});
  expert_ids = upload(model.machine(), chosen, DType::kI32, {count, tokens, 1});
  weights = upload(model.machine(), std::vector<float>(count * tokens, 1), DType::kF32, {count, tokens, 1});
}

// Each slab takes its codes from its own place in one pool. With scales of 1 they are exact in `input` too.
void Batches::make_input_fp8(const Model& model) {
  const Machine& machine = model.machine();
  const Shape& shape = model.shape();
  const std::int64_t size = std::ranges::max(live, {}, &Run::tokens).tokens * shape.hidden + 16 * std::ssize(live);
  std::vector<std::uint8_t> codes(size);
  std::vector<float> values(size);
  for (std::int64_t i = 0; i < size; ++i) values[i] = from_e4m3(codes[i] = to_e4m3(random_value(i, kInputSeed)));
  const Tensor code_pool = upload(machine, codes, DType::kF8E4M3, {size});
  const Tensor value_pool = upload(machine, values, DType::kF32, {size});

  codes_ = Tensor(DType::kF8E4M3, machine.device(), {count, tokens, shape.hidden});
  for (std::int64_t i = 0; i < std::ssize(live); ++i) {
    const auto fill = [&, run = live[i]](const TensorView& all, const TensorView& pool) {
      copy(all.select(0, run.first / tokens).slice(0, run.first % tokens, run.tokens),
           pool.slice(0, 16 * i, run.tokens * shape.hidden).split(0, run.tokens), machine.stream());
    };
    fill(codes_, code_pool);
    fill(input, value_pool);
  }
  const Tensor one = upload(machine, std::vector<float>{1}, DType::kF32, {1});
  scales_ = Tensor(DType::kF32, machine.device(),
                   {count, shape.experts, ceil_div(shape.hidden, kInputScaleGroup), tokens / shape.experts});
  copy(scales_, {one.view().data, DType::kF32, machine.device(), 4, scales_.view().shape}, machine.stream());
  synchronize(machine.device(), machine.stream());
}

void Batches::draw_adapters(const Machine& machine, std::span<const int> slots, bool by_request, std::mt19937& random) {
  std::vector<std::int32_t> slot_of_token(count * tokens, -1);
  const auto draw_for = [&](std::int64_t first, std::int64_t length) {
    const auto drawn = static_cast<std::int32_t>(random() % slots.size());
    std::fill_n(slot_of_token.begin() + first, length, slots[drawn]);
    if (slots[drawn] >= 0) std::fill_n(adapters.begin() + first, length, drawn);
    return slots[drawn];
  };
  if (!by_request) {
    for (const Run& run : live) {
      for (std::int64_t i = 0; i < run.tokens; ++i) draw_for(run.first + i, 1);
    }
    slot_ids = upload(machine, slot_of_token, DType::kI32, {count, tokens});
    return;
  }
  const std::int64_t requests = ceil_div(tokens, kMeanRequestTokens);
  std::vector<std::int32_t> starts(count * (requests + 1));
  std::vector<std::int32_t> slot_of_request;
  for (std::int64_t index = 0; index < count; ++index) {
    const std::span own = std::span(starts).subspan(index * (requests + 1), requests + 1);
    for (std::int32_t& start : own.subspan(1)) start = static_cast<std::int32_t>(random() % tokens);
    own.back() = static_cast<std::int32_t>(tokens);
    std::ranges::sort(own);
    for (std::int64_t i = 0; i < requests; ++i)
      slot_of_request.push_back(draw_for(index * tokens + own[i], own[i + 1] - own[i]));
  }
  seg_indptr_ = upload(machine, starts, DType::kI32, {count, requests + 1});
  req_to_lora_ = upload(machine, slot_of_request, DType::kI32, {count, requests});
}

Batch Batches::operator[](std::int64_t index) const {
  const auto part = [index](const TensorView& all) { return all.defined() ? all.select(0, index) : all; };
  Batch batch{.input = part(input),
              .adapters = {.ids = part(slot_ids), .seg_indptr = part(seg_indptr_), .req_to_lora = part(req_to_lora_)},
              .output = part(output),
              .slab_counts = part(slab_counts_),
              .expected_pairs = slab_pairs_};
  if (slab_pairs_ == 0) batch.routing = {part(expert_ids), part(weights)};
  if (codes_.view().defined()) {
    batch.input = part(codes_);
    batch.input_scales = part(scales_).transpose(1, 2);
  }
  return batch;
}

std::size_t Batches::workspace_bytes(const Experts& experts) const {
  return slab_pairs_ > 0 ? experts.slab_workspace_bytes(tokens) : experts.workspace_bytes(tokens);
}

double Batches::floor_us(const Model& model, const Rates& rates) const {
  double sum = 0;
  for (std::int64_t index = 0; index < count; ++index) {
    const auto experts = download<std::int32_t>(expert_ids.view().select(0, index), model.machine().stream());
    sum += bench::floor_us(model.shape(), model.kind(), rates, experts,
                           std::span(adapters).subspan(index * tokens, tokens), model.adapter_forms());
  }
  return sum / static_cast<double>(count);
}

}  // namespace moiety::bench
