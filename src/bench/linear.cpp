#include "bench/linear.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <random>
#include <sstream>

#include "bench/base_product.hpp"
#include "bench/quantized.hpp"
#include "bench/timing.hpp"
#include "core/text.hpp"
#include "moiety/linear.hpp"

namespace moiety::bench {
namespace {

constexpr int kTimedRounds = 20;
constexpr double kAim = 1.25;
constexpr double kGreatestError = 0.02;
// On a GPU, a graph runs through copies of the layer that are this large together, so that no weights stay in L2.
constexpr double kRotatedBytes = 160e6;
constexpr int kMostCopies = 16;
// A graph of short batches has at least so many calls, so that its own launch counts for little.
constexpr int kLeastCalls = 8;
constexpr std::int64_t kShortBatch = 256;

// Projections that share an input are one product.
std::vector<DenseShape> attention_shapes() {
  return {{"qwen3-qkv", 2048, {4096, 512, 512}}, {"qwen3-o", 4096, {2048}},   {"dsv3-qkv_a", 7168, {1536, 576}},
          {"dsv3-q_b", 1536, {24576}},           {"dsv3-kv_b", 512, {32768}}, {"dsv3-o", 16384, {7168}}};
}

DenseShape parse_sizes(const std::string& name) {
  constexpr std::int64_t kLargest = 1 << 20;
  DenseShape shape{.name = name};
  std::istringstream words(name);
  bool valid = words >> shape.in && shape.in > 0 && shape.in <= kLargest;
  for (char separator = 'x'; valid && !words.eof(); separator = '+') {
    std::int64_t& out = shape.outs.emplace_back();
    valid = words.get() == separator && words >> out && out > 0 && out <= kLargest;
  }
  if (valid && !shape.outs.empty() && shape.outs.size() <= kMaxOutputs) return shape;
  fail(ErrorCode::kInvalidArgument,
       "shape: expected qwen3, dsv3, one of their products such as qwen3-qkv, or sizes as INxOUT+OUT, got '{}'", name);
}

float unit_deviation(std::int64_t columns) { return 1 / std::sqrt(static_cast<float>(columns)); }

// One layer's weights and pool.
struct DenseLayer {
  std::vector<Tensor> memory;
  TensorView stacked;  // of all outputs, if they are plain
  std::vector<Projection> weights;
  std::optional<Linear> linear;
};

// One shape's layers. An adapter's effect is about as large as the base product.
class DenseModel {
 public:
  DenseModel(const Machine& machine, const DenseShape& shape, const WeightKind& kind, std::int64_t most_tokens)
      : machine(machine),
        shape(shape),
        dtype(kind.dtype),
        columns(std::accumulate(shape.outs.begin(), shape.outs.end(), std::int64_t{0})) {
    const bool on_gpu = machine.device().kind == DeviceKind::kCuda;
    const double bytes = kind.bytes(columns, shape.in);
    const double copies = on_gpu ? std::min<double>(std::ceil(kRotatedBytes / bytes), kMostCopies) : 1;
    require_bytes(machine, shape.name,
                  2 * copies * bytes + 8.0 * static_cast<double>(most_tokens * (columns + shape.in)));
    for (Adapter& adapter : adapters) {
      for (std::size_t i = 0; i < shape.outs.size(); ++i) {
        adapter.targets[i] = {random_matrix(kRank, shape.in), random_matrix(shape.outs[i], kRank)};
      }
    }
    layers.resize(static_cast<std::size_t>(copies));
    for (DenseLayer& layer : layers) draw(layer, kind);
    if (on_gpu && !kind.quantized()) cublas = cublas_product(machine);
  }

  // One token's outputs, end to end, by code that shares nothing with a back end.
  std::vector<float> expected(const DenseLayer& layer, const std::vector<float>& x, int adapter) const {
    std::vector<float> all;
    for (std::size_t i = 0; i < shape.outs.size(); ++i) {
      const Projection& weights = layer.weights[i];
      std::vector<float> y = weights.quantized() ? machine.multiply_quantized(weights, 0, x)
                                                 : machine.multiply(weights.weight.select(0, 0), x);
      if (adapter >= 0) {
        const Lora& lora = adapters[adapter].targets[i];
        const std::vector<float> update =
            machine.multiply(lora.b.select(0, 0), machine.multiply(lora.a.select(0, 0), x));
        std::ranges::transform(y, update, y.begin(), std::plus<>());
      }
      all.insert(all.end(), y.begin(), y.end());
    }
    return all;
  }

  const Machine& machine;
  const DenseShape& shape;
  const DType dtype;
  const std::int64_t columns;  // of all outputs
  std::array<Adapter, kAdapters> adapters;
  std::vector<DenseLayer> layers;
  std::unique_ptr<BaseProduct> cublas;  // without it, the base product is `forward` with no adapters

 private:
  TensorView random_matrix(std::int64_t rows, std::int64_t in) {
    return memory_.emplace_back(machine.random(dtype, {1, rows, in}, unit_deviation(in), memory_.size() + 1));
  }

  void draw(DenseLayer& layer, const WeightKind& kind) {
    if (!kind.quantized()) layer.stacked = random_matrix(columns, shape.in);
    std::int64_t first = 0;
    for (const std::int64_t out : shape.outs) {
      layer.weights.push_back(kind.quantized() ? random_quantized(machine, kind, 1, out, shape.in, layer.memory)
                                               : Projection{layer.stacked.slice(1, first, out)});
      first += out;
    }
    synchronize(machine.device(), machine.stream());
    layer.linear.emplace(layer.weights, Options{.backend = machine.backend, .threads = machine.threads()});
    for (int id = 0; id < kAdapters; ++id) layer.linear->adapters().replace(id, adapters[id], machine.stream());
  }

  std::vector<Tensor> memory_;
};

enum class Method { kBase, kForward, kUpdate, kUpdateBeside };
constexpr std::array kMethodNames{"the base product", "forward", "add_update", "add_update beside"};

// One batch, in which each token has one of the adapters at random.
class DenseBatch {
 public:
  DenseBatch(const DenseModel& model, std::int64_t tokens)
      : model_(model),
        machine_(model.machine),
        input_(machine_.random(model.dtype, {tokens, model.shape.in}, 1, 0)),
        output_(model.dtype, machine_.device(), {tokens, model.columns}),
        device_ids_(DType::kI32, machine_.device(), {tokens}),
        scratch_(DType::kU8, machine_.device(),
                 {static_cast<std::int64_t>(model.layers[0].linear->workspace_bytes(tokens))}),
        ids_(tokens),
        calls_(model.layers.size()) {
    std::mt19937 random(tokens);
    for (std::int32_t& id : ids_) id = static_cast<std::int32_t>(random() % kAdapters);
    copy(device_ids_, TensorView::contiguous(ids_.data(), DType::kI32, {}, {tokens}), machine_.stream());
    if (machine_.device().kind == DeviceKind::kCuda && tokens <= kShortBatch) {
      calls_ = round_up(std::size_t{kLeastCalls}, model.layers.size());
    }
  }

  /// Of one call. It throws unless the timed work gives the right result.
  Timer checked_timer(Method method) const {
    run(method, model_.layers[0]);  // outside a capture, where libraries may set themselves up
    const Timer all = machine_.record([this, method] {
      for (std::size_t call = 0; call < calls_; ++call) run(method, model_.layers[call % model_.layers.size()]);
    });
    // Any row that the work leaves out then differs from what is expected.
    copy(output_, input_.view().select(1, 0).repeat(1, model_.columns), machine_.stream());
    all();
    const std::int64_t last = std::ssize(ids_) - 1;
    for (const std::int64_t token : {std::int64_t{0}, last / 2, last}) check_token(method, token);
    return [all, calls = static_cast<double>(calls_)] { return all() / calls; };
  }

 private:
  void run(Method method, const DenseLayer& layer) const {
    LinearBatch batch{.input = input_};
    std::int64_t first = 0;
    for (std::size_t i = 0; i < model_.shape.outs.size(); first += model_.shape.outs[i++]) {
      batch.outputs[i] = output_.view().slice(1, first, model_.shape.outs[i]);
    }
    const Workspace workspace{scratch_.view().data, scratch_.bytes()};
    const auto operands = [&] { return DenseOperands{layer.stacked.select(0, 0), input_, output_}; };
    if (method == Method::kUpdateBeside) {
      batch.outputs_ready = model_.cublas->run_beside(operands());
    } else if (method != Method::kForward) {
      model_.cublas ? model_.cublas->run(operands()) : layer.linear->forward(batch, workspace, machine_.stream());
    }
    batch.adapters.ids = device_ids_;
    if (method == Method::kForward) {
      layer.linear->forward(batch, workspace, machine_.stream());
    } else if (method != Method::kBase) {
      layer.linear->add_update(batch, workspace, machine_.stream());
    }
  }

  void check_token(Method method, std::int64_t token) const {
    const std::vector<float> actual = download<float>(output_.view().select(0, token), machine_.stream());
    const std::vector<float> expected =
        model_.expected(model_.layers.back(), download<float>(input_.view().select(0, token), machine_.stream()),
                        method == Method::kBase ? -1 : ids_[token]);
    double squares = 0;
    double norm = 0;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      squares += std::pow(actual[i] - expected[i], 2);
      norm += std::pow(expected[i], 2);
    }
    const double error = std::sqrt(squares / norm);
    if (error <= kGreatestError) return;  // which NaN never is
    throw std::runtime_error(
        text("{} gives token {} a relative error of {:.3g}", kMethodNames[static_cast<int>(method)], token, error));
  }

  const DenseModel& model_;
  const Machine& machine_;
  Tensor input_;
  Tensor output_;
  Tensor device_ids_;
  Tensor scratch_;
  std::vector<std::int32_t> ids_;
  std::size_t calls_;  // a whole number of turns through the layers
};

void measure_batch(const DenseModel& model, std::int64_t tokens, Results& results) {
  const DenseBatch batch(model, tokens);
  const Timer baseline = batch.checked_timer(Method::kBase);
  for (const Method method : {Method::kForward, Method::kUpdate, Method::kUpdateBeside}) {
    if (method == Method::kUpdateBeside && model.cublas == nullptr) continue;
    Cost cost{.name = kMethodNames[static_cast<int>(method)], .shape = model.shape.name, .tokens = tokens};
    cost.error = error_of([&] {
      const std::vector<double> times =
          interleaved_medians(std::array{batch.checked_timer(method), baseline}, kTimedRounds);
      cost.time_us = times[0];
      cost.baseline_us = times[1];
      cost.target_us = kAim * times[1];
    });
    results.add(cost);
  }
}

}  // namespace

std::vector<DenseShape> dense_shapes(const std::vector<std::string>& names) {
  if (names.empty()) return attention_shapes();
  std::vector<DenseShape> shapes;
  for (const std::string& name : names) {
    const std::size_t before = shapes.size();
    for (const DenseShape& shape : attention_shapes()) {
      if (shape.name == name || shape.name.starts_with(name + "-")) shapes.push_back(shape);
    }
    if (shapes.size() == before) shapes.push_back(parse_sizes(name));
  }
  return shapes;
}

void measure_linear(const Machine& machine, const DenseShape& shape, const WeightKind& kind, TokenCounts token_counts,
                    Results& results) {
  results.progress << "linear: preparing " << shape.name << std::endl;
  const std::string error = error_of([&] {
    const DenseModel model(machine, shape, kind, std::ranges::max(token_counts));
    machine.settle_if_freed();
    for (const std::int64_t tokens : token_counts) measure_batch(model, tokens, results);
  });
  if (!error.empty()) results.add(Cost{.name = "linear", .shape = shape.name, .error = error});
}

}  // namespace moiety::bench
