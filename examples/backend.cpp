// A back end in plain loops. It knows nothing of adapters, and gets them by calling the two hooks.
//   backend tests/cases/qwen3_moe/model 1 tests/cases/qwen3_moe/adapters/fused_r4
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <moiety/moiety.hpp>
#include <vector>

using moiety::DType;
using moiety::TensorView;

namespace {

// A contiguous copy, whatever the view's strides and type.
template <class T>
std::vector<T> values_of(const TensorView& view) {
  std::vector<T> values(view.elements());
  const DType dtype = std::is_integral_v<T> ? DType::kI64 : DType::kF32;
  moiety::copy(TensorView::contiguous(values.data(), dtype, {}, std::span(view.shape).first(view.ndim)), view);
  return values;
}

void multiply(const moiety::Projection& projection, std::int64_t expert, const float* input, float* output) {
  const std::vector<float> matrix = values_of<float>(projection.weight.select(0, expert));
  const std::int64_t columns = projection.weight.shape[2];
  for (std::int64_t i = 0; i < std::ssize(matrix); ++i) output[i / columns] += matrix[i] * input[i % columns];
}

class LoopRunner : public moiety::Runner {
 public:
  explicit LoopRunner(const moiety::Problem& problem) : weights_(problem.routed), k_(problem.config.top_k) {}

  // A back end that is meant to be fast asks for its memory here, and allocates none in `run`.
  std::size_t workspace_bytes(std::int64_t /*tokens*/) const override { return 0; }

  void run(const moiety::Call& call) const override {
    const moiety::Batch& batch = call.batch;
    const std::int64_t tokens = batch.input.shape[0];
    const std::int64_t hidden = weights_.hidden();
    const std::int64_t width = weights_.width();
    const std::int64_t pairs = tokens * k_;
    const auto by_pair = [&](std::vector<float>& values) {
      return TensorView::contiguous(values.data(), DType::kF32, {}, {tokens, k_, std::ssize(values) / pairs});
    };
    const std::vector<float> input = values_of<float>(batch.input);
    const std::vector<std::int64_t> experts = local_experts(batch);

    std::vector<float> gate_up(pairs * 2 * width);
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      if (experts[pair] < 0) continue;
      multiply(weights_.gate, experts[pair], &input[pair / k_ * hidden], &gate_up[pair * 2 * width]);
      multiply(weights_.up, experts[pair], &input[pair / k_ * hidden], &gate_up[(pair * 2 + 1) * width]);
    }
    if (call.hooks.after_gate_up) call.hooks.after_gate_up({batch, false, batch.input, by_pair(gate_up), call.stream});

    std::vector<float> activated(pairs * width);
    std::vector<float> terms(pairs * hidden);
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      if (experts[pair] < 0) continue;
      const float* gate = &gate_up[pair * 2 * width];
      for (std::int64_t i = 0; i < width; ++i) {
        activated[pair * width + i] = gate[i] / (1 + std::exp(-gate[i])) * gate[width + i];
      }
      multiply(weights_.down, experts[pair], &activated[pair * width], &terms[pair * hidden]);
    }
    if (call.hooks.after_down) call.hooks.after_down({batch, false, by_pair(activated), by_pair(terms), call.stream});

    const std::vector<float> shares = values_of<float>(batch.routing.weights);
    std::vector<float> output(tokens * hidden);
    for (std::int64_t pair = 0; pair < pairs; ++pair) {
      if (experts[pair] < 0) continue;
      for (std::int64_t i = 0; i < hidden; ++i)
        output[pair / k_ * hidden + i] += shares[pair] * terms[pair * hidden + i];
    }
    moiety::copy(batch.output, TensorView::contiguous(output.data(), DType::kF32, {}, {tokens, hidden}));
  }

 private:
  static std::vector<std::int64_t> local_experts(const moiety::Batch& batch) {
    std::vector<std::int64_t> experts = values_of<std::int64_t>(batch.routing.ids);
    if (!batch.expert_map.defined()) return experts;
    const std::vector<std::int64_t> map = values_of<std::int64_t>(batch.expert_map);
    for (std::int64_t& expert : experts) expert = expert < 0 ? -1 : map[expert];
    return experts;
  }

  moiety::ExpertWeights weights_;
  std::int64_t k_;
};

class LoopBackend : public moiety::Backend {
 public:
  std::string name() const override { return "loops"; }

  std::optional<std::string> why_not(const moiety::Problem& problem) const override {
    const auto& [gate, up, down] = problem.routed;
    const moiety::ExpertsConfig& config = problem.config;
    const auto& [kind, alpha, limit, up_offset] = config.activation;
    if (problem.device.kind != moiety::DeviceKind::kCpu) return "it runs on the CPU";
    if (problem.shared.defined()) return "it has no shared expert";
    if (gate.bias.defined() || up.bias.defined() || down.bias.defined()) return "it has no biases";
    if (config.weight_on_input || config.no_combine || config.routed_scaling_factor != 1) return "it gives a plain sum";
    const bool silu = kind == moiety::ActivationKind::kSilu && alpha == 1 && std::isinf(limit) && up_offset == 0;
    if (!silu || !problem.routed.gated()) return "it computes plain SwiGLU only";
    return std::nullopt;
  }

  std::unique_ptr<moiety::Runner> prepare(const moiety::Problem& problem) const override {
    return std::make_unique<LoopRunner>(problem);
  }
};

std::vector<float> run(const std::string& backend, char** argv) {
  moiety::LoadOptions options;
  options.backend = backend;
  options.device = moiety::Device{};
  moiety::Layer layer = moiety::Layer::load(argv[1], std::stoi(argv[2]), options);
  const std::int32_t adapter = layer.load_adapter(argv[3]).id;
  std::vector<float> values(layer.weights().router.weight.shape[1], 1);
  const auto row = TensorView::contiguous(values.data(), DType::kF32, {}, {1, std::ssize(values)});
  layer.forward(
      {.input = row, .adapters = {.ids = TensorView::contiguous(&adapter, DType::kI32, {}, {1})}, .output = row});
  return values;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::fprintf(stderr, "usage: %s MODEL LAYER ADAPTER\n", argv[0]);
    return 2;
  }
  moiety::register_backend(std::make_shared<LoopBackend>());
  const auto close = [](float first, float second) { return std::abs(first - second) < 1e-4; };
  const bool agrees = std::ranges::equal(run("loops", argv), run("reference", argv), close);
  std::printf("with an adapter, it %s the reference\n", agrees ? "agrees with" : "differs from");
  return agrees ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
