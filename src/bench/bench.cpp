#include "bench/bench.hpp"

#include <algorithm>

#include "bench/linear.hpp"
#include "bench/suites.hpp"
#include "core/field_checks.hpp"
#include "core/text.hpp"
#include "layer/compute/backend_registry.hpp"

namespace moiety::bench {
namespace {

constexpr std::int64_t kMaxTokens = 1 << 20;
constexpr std::int64_t kLongBatch = 40960;

struct Part {
  const char* name;
  void (*measure)(const Model&, TokenCounts, Results&);
  std::vector<std::string> shapes;
  std::vector<std::int64_t> tokens;
  void (*measure_without_weights)(const Machine&, const Shape&, DType, TokenCounts, Results&) = nullptr;
};

std::vector<Part> suite_of(const Request& request, const WeightKind& kind) {
  const bool on_cpu = request.device.kind == DeviceKind::kCpu;
  const std::vector<std::string> shapes{"qwen3", "mixtral", "dsv3", "gpt-oss"};
  std::vector<std::int64_t> tokens{1, 16, 64, 256};
  if (!on_cpu) tokens.push_back(4096);
  if (request.suite == "standard") return {{"floors", measure_floors, shapes, tokens}};
  if (request.suite == "costs") {
    const std::vector<std::string> untuned{"16x8x4096x1536", "60x4x2048x704"};
    std::vector<Part> parts{{"idle pool", measure_idle_pool, shapes, tokens},
                            {"routing", measure_routing, {"qwen3"}, {1}},
                            {"256 slots", measure_pool_size, {"qwen3", "256x8x2048x512"}, {1, 32, tokens.back()}},
                            {"replace", measure_replace, {"qwen3"}, {1}},
                            {"floors", measure_floors, untuned, tokens}};
    if (kind.format == WeightFormat::kInt4) parts.push_back({"act-order", measure_act_order, shapes, tokens});
    return parts;
  }
  if (request.suite == "traffic") {
    const std::vector<std::string> unusual{"512x10x2048x512", "60x4x2048x704"};
    const std::vector<std::int64_t> prefill =
        on_cpu ? std::vector<std::int64_t>{1000} : std::vector<std::int64_t>{1000, 4096};
    std::vector<std::int64_t> odd{2, 3, 33, 1000};
    if (!on_cpu) odd.push_back(kLongBatch);
    std::vector<Part> parts{{"routes", measure_routes, shapes, tokens},
                            {"requests", measure_requests, shapes, prefill},
                            {"adapters", measure_adapter_kinds, shapes, tokens},
                            {"odd sizes", measure_uniform, shapes, odd}};
    if (!on_cpu) parts.push_back({"capped workspace", measure_capped, shapes, {kLongBatch}});
    if (request.shapes.empty()) parts.push_back({"unusual shapes", measure_uniform, unusual, tokens});
    return parts;
  }
  if (request.suite == "adapters") {
    std::erase(tokens, 64);
    return {{"sweep", measure_adapter_sweep, shapes, tokens}};
  }
  if (request.suite == "training") {
    tokens = on_cpu ? std::vector<std::int64_t>{256, 1024} : std::vector<std::int64_t>{4096, 16384};
    return {{"training", measure_training, {"qwen3", "gpt-oss"}, tokens}};
  }
  if (request.suite == "slabs") return {{"slabs", measure_slabs, {"dsv3-ep8", "dsv3-ep32"}, {16, 128}}};
  if (request.suite == "dispatch") return {{"packing", nullptr, {"dsv3"}, {tokens.back()}, measure_packing}};
  if (request.suite == "linear") return {{"linear", nullptr, {}, tokens}};  // its shapes are not those of experts
  fail(ErrorCode::kInvalidArgument,
       "suite: expected standard, costs, traffic, adapters, slabs, dispatch, linear or training, got '{}'",
       request.suite);
}

std::vector<Part> parts_of(const Request& request, const WeightKind& kind) {
  for (const std::int64_t tokens : request.tokens) {
    if (tokens < 1 || tokens > kMaxTokens) {
      fail(ErrorCode::kInvalidArgument, "tokens: expected 1 to {}, got {}", kMaxTokens, tokens);
    }
  }
  std::vector<Part> parts = suite_of(request, kind);
  for (Part& part : parts) {
    if (!request.shapes.empty() && !part.shapes.empty()) part.shapes = request.shapes;
    if (!request.tokens.empty()) part.tokens = request.tokens;
  }
  return parts;
}

WeightKind kind_of(const Request& request) {
  const bool on_cpu = request.device.kind == DeviceKind::kCpu;
  const std::optional<WeightKind> kind = WeightKind::called(request.weights, request.device.kind);
  if (kind && (on_cpu || kind->dtype != DType::kF32)) return *kind;
  fail(ErrorCode::kUnsupported,
       "weights: '{}' is not supported on {}; expected bf16, fp16, {}int4, int8, fp8, mxfp4 or nvfp4", request.weights,
       request.device.name(), on_cpu ? "f32, " : "");
}

std::unique_ptr<Machine> machine_of(const Request& request) {
  check_fields(Options{.threads = request.threads});
  return request.device.kind == DeviceKind::kCpu ? host_machine(request.threads, request.most_host_bytes)
                                                 : cuda_machine(request.device.index);
}

// In the order of their first use.
std::vector<std::string> shapes_of(const std::vector<Part>& parts) {
  std::vector<std::string> shapes;
  for (const Part& part : parts) {
    for (const std::string& name : part.shapes) {
      if (std::ranges::find(shapes, name) == shapes.end()) shapes.push_back(name);
    }
  }
  return shapes;
}

// The parts share one model, since drawing it takes longer than most of them.
void measure_shape(const Machine& machine, const Shape& shape, const WeightKind& kind, const std::vector<Part>& parts,
                   Results& results) {
  machine.settle();
  std::optional<Model> model;
  for (const Part& part : parts) {
    if (std::ranges::find(part.shapes, shape.name) == part.shapes.end()) continue;
    results.progress << part.name << ": preparing " << shape.name << std::endl;
    machine.settle_if_freed();
    if (part.measure == nullptr) {
      part.measure_without_weights(machine, shape, kind.dtype, part.tokens, results);
      continue;
    }
    const std::string error = error_of([&] {
      if (!model) model.emplace(machine, shape, kind);
      part.measure(*model, part.tokens, results);
    });
    if (!error.empty()) results.add(Row{.shape = shape.name, .error = text("{}: {}", part.name, error)});
  }
}

}  // namespace

bool run(const Request& request, std::ostream& out, std::ostream& progress) {
  const WeightKind kind = kind_of(request);
  const std::vector<Part> parts = parts_of(request, kind);
  const std::vector<DenseShape> dense =
      request.suite == "linear" ? dense_shapes(request.shapes) : std::vector<DenseShape>();
  check_backend_name(request.backend);
  if (request.every_tile && request.device.kind == DeviceKind::kCpu) {
    fail(ErrorCode::kInvalidArgument, "every-tile: only a GPU has tile shapes");
  }
  const std::unique_ptr<Machine> machine = machine_of(request);
  machine->backend = request.backend;
  for (const Part& part : parts) {
    const std::int64_t most_tokens = *std::max_element(part.tokens.begin(), part.tokens.end());
    for (const std::string& name : part.shapes) {
      const Shape shape = Shape::parse(name);
      if (part.measure != nullptr) Model::require_memory(*machine, shape, kind, most_tokens);
    }
  }

  progress << "measuring the rates of " << machine->name() << std::endl;
  Results results{{machine->name(), request.weights, measure_rates(*machine, kind)}, progress, request.every_tile};
  results.rate_timers = machine->rate_timers(kind.dtype);
  results.report.suite = request.suite;
  results.report.backend = request.backend;
  progress << heading_of(results.report) << std::endl;
  for (const std::string& name : shapes_of(parts)) measure_shape(*machine, Shape::parse(name), kind, parts, results);
  for (const DenseShape& shape : dense) measure_linear(*machine, shape, kind, parts[0].tokens, results);
  (request.json ? print_json : print_table)(results.report, out);
  return results.report.complete();
}

}  // namespace moiety::bench
