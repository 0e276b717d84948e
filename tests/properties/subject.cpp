#include "properties/subject.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <limits>

#include "core/runtime.hpp"
#include "support/rig.hpp"

namespace moiety::test {
namespace {

constexpr int kGuard = 0xA5;

Scenario plainly(Scenario scenario) {
  scenario.weight_layout = WeightLayout::kSeparate;
  scenario.call_layout = CallLayout::kContiguous;
  scenario.input_dtype = scenario.output_dtype = scenario.routing_dtype = DType::kF32;
  scenario.attached = scenario.by_request = scenario.adapters_as_hooks = scenario.in_place = false;
  return scenario;
}

// A hook that any device can run, and whose effect shows both what it was given and where it wrote.
void move_columns(const HookCall& call) {
  const TensorView input = call.input.ndim == 2 ? call.input.repeat(1, call.values.shape[1]) : call.input;
  const std::int64_t last = call.values.shape[2] - 1;
  copy(call.values.select(2, last), call.values.select(2, 0), call.stream);
  copy(call.values.select(2, 0), input.select(2, input.shape[2] - 1), call.stream);
}

LayerOptions options_for(const Scenario& scenario, const std::string& backend, int threads) {
  LayerOptions options;
  options.backend = backend;
  options.threads = threads;
  options.max_adapters = static_cast<int>(scenario.ranks.size());
  options.max_rank = scenario.ranks.empty() ? 0 : std::ranges::max(scenario.ranks);
  options.adapters_as_hooks = scenario.adapters_as_hooks;
  if (scenario.after_gate_up) options.hooks.after_gate_up = move_columns;
  if (scenario.after_down) options.hooks.after_down = move_columns;
  return options;
}

template <class T>
std::vector<T> joined(const Tokens& tokens, std::vector<T> Token::*field) {
  std::vector<T> all;
  for (const Token& token : tokens) all.insert(all.end(), (token.*field).begin(), (token.*field).end());
  return all;
}

template <class T>
std::vector<T> joined(const Tokens& tokens, T Token::*field) {
  std::vector<T> all;
  for (const Token& token : tokens) all.push_back(token.*field);
  return all;
}

template <class T>
void deal(const std::vector<T>& all, Results& results, std::vector<T> Result::*field) {
  const std::size_t size = all.size() / results.size();
  for (std::size_t i = 0; i < results.size(); ++i) {
    (results[i].*field).assign(all.begin() + i * size, all.begin() + (i + 1) * size);
  }
}

// Each run of tokens with one adapter is a request, and an empty one comes first.
AdapterChoice as_requests(Tensors& tensors, const Tokens& tokens) {
  std::vector<std::int64_t> starts{0};
  std::vector<std::int64_t> adapters{0};
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) {
    if (i > 0 && tokens[i].adapter == tokens[i - 1].adapter) continue;
    starts.push_back(i);
    adapters.push_back(tokens[i].adapter);
  }
  starts.push_back(std::ssize(tokens));
  return {.seg_indptr = tensors.ids({std::ssize(starts)}, starts),
          .req_to_lora = tensors.ids({std::ssize(adapters)}, adapters)};
}

}  // namespace

Subject::Subject(const Sample& sample, const std::string& backend, int threads, std::size_t max_workspace_bytes)
    : sample_(sample),
      scenario_(backend == "reference" ? plainly(sample.scenario) : sample.scenario),
      device_(device_of(backend)) {
  const LayerWeights weights = place(tensors_, device_, sample.weights, scenario_.weight_layout);
  LayerOptions options = options_for(scenario_, backend, threads);
  options.max_workspace_bytes = max_workspace_bytes;
  AdapterPool& pool =
      scenario_.router
          ? layer_.emplace(LayerConfig{scenario_.router->config, scenario_.config}, weights, options).adapters()
          : experts_.emplace(scenario_.config, weights.routed, weights.shared, options).adapters();
  for (int id = 0; id < std::ssize(sample.adapters); ++id) {
    if (scenario_.attached) {
      pool.attach(id, place(tensors_, device_, sample.adapters[id]));
    } else {
      pool.replace(id, sample.adapters[id]);
    }
  }
}

Batch Subject::place_batch(Tensors& tensors, const Tokens& tokens, Placed& output) const {
  const std::int64_t count = std::ssize(tokens);
  const std::int64_t hidden = scenario_.sizes.hidden;
  const std::int64_t top_k = scenario_.config.top_k;
  const CallLayout layout = scenario_.call_layout;
  const auto ids = [&](const TensorView& values) {
    return place(tensors, device_, values, scenario_.id_dtype, layout).view;
  };
  const auto weights = [&](const Shape& shape, const std::vector<float>& values) {
    return place(tensors, device_, tensors.floats(shape, values), scenario_.routing_dtype, layout).view;
  };

  const std::vector<float> inputs = joined(tokens, &Token::input);
  const Placed input = place(tensors, device_, TensorView::contiguous(inputs.data(), DType::kF32, {}, {count, hidden}),
                             scenario_.input_dtype, layout);
  const Shape shape = scenario_.config.no_combine ? Shape{count, top_k, hidden} : Shape{count, hidden};
  output = scenario_.in_place ? input : make_placed(tensors, device_, scenario_.output_dtype, shape, layout);

  Batch batch{.input = input.view, .output = output.view, .expert_map = ids(sample_.expert_map)};
  if (!tokens.front().experts.empty()) {
    batch.routing = {ids(tensors.ids({count, top_k}, joined(tokens, &Token::experts))),
                     weights({count, top_k}, joined(tokens, &Token::weights))};
  }
  if (scenario_.shared_weights) batch.shared_weights = weights({count}, joined(tokens, &Token::shared_weight));
  if (std::ranges::any_of(tokens, [](const Token& token) { return token.adapter >= 0; })) {
    const AdapterChoice choice = scenario_.by_request
                                     ? as_requests(tensors, tokens)
                                     : AdapterChoice{tensors.ids({count}, joined(tokens, &Token::adapter))};
    batch.adapters = {ids(choice.ids), ids(choice.seg_indptr), ids(choice.req_to_lora), ids(sample_.enabled),
                      ids(sample_.ranks)};
  }
  return batch;
}

Workspace Subject::prepare_workspace(std::size_t bytes, Scratch scratch) {
  constexpr std::int64_t kOffset = 16;  // the least alignment that the API allows
  const std::int64_t needed = kOffset + static_cast<std::int64_t>(bytes) + kGuardBytes;
  if (workspace_.view().shape[0] < needed) workspace_ = Tensor(DType::kU8, device_, {needed});
  std::byte* data = static_cast<std::byte*>(workspace_.view().data) + kOffset;
  if (scratch != Scratch::kLastCall) runtime_of(device_).fill(data, scratch == Scratch::kOnes ? 0xFF : 0, bytes, {});
  return guarded({data}, bytes, device_);
}

Workspace Subject::guarded(Workspace memory, std::size_t bytes, Device device) {
  runtime_of(device).fill(static_cast<std::byte*>(memory.data) + bytes, kGuard, kGuardBytes, {});
  return {memory.data, bytes};
}

void Subject::check_call(Workspace memory, const std::string& call) {
  EXPECT_EQ(layer_ ? layer_->take_faults() : experts_->take_faults(), 0U) << call;
  std::vector<std::uint8_t> guard(kGuardBytes);
  const std::byte* end = static_cast<std::byte*>(memory.data) + memory.bytes;
  copy(TensorView::contiguous(guard.data(), DType::kU8, {}, {kGuardBytes}),
       TensorView::contiguous(end, DType::kU8, device_, {kGuardBytes}));
  EXPECT_EQ(std::ranges::count(guard, kGuard), kGuardBytes) << call << " overran its memory";
}

std::size_t Subject::workspace_bytes(std::int64_t tokens) const {
  return layer_ ? layer_->workspace_bytes(tokens) : experts_->workspace_bytes(tokens);
}

std::size_t Subject::backward_workspace_bytes(std::int64_t tokens) const {
  return layer_ ? layer_->backward_workspace_bytes(tokens) : experts_->backward_workspace_bytes(tokens);
}

void Subject::spoil_adapter(int id) {
  const Adapter adapter = place(tensors_, device_, sample_.adapters[id]);
  for (const Lora& lora : adapter.targets) {
    if (!lora.defined()) continue;
    fill(lora.a, std::numeric_limits<float>::quiet_NaN());
    fill(lora.b, std::numeric_limits<float>::quiet_NaN());
  }
  (layer_ ? layer_->adapters() : experts_->adapters()).attach(id, adapter);
}

Results Subject::run(const Tokens& tokens, Scratch scratch) {
  Tensors tensors;
  Placed output;
  const Batch batch = place_batch(tensors, tokens, output);
  const std::int64_t count = std::ssize(tokens);
  const Workspace workspace = prepare_workspace(workspace_bytes(count), scratch);

  Results results(count);
  if (layer_) {
    const Shape shape{count, scenario_.config.top_k};
    const Routing record{make_placed(tensors, device_, scenario_.id_dtype, shape, scenario_.call_layout).view,
                         make_placed(tensors, device_, DType::kF32, shape, scenario_.call_layout).view};
    layer_->forward({batch.input, batch.adapters, batch.output, {}, batch.routing, record}, workspace);
    deal(ids_of(record.ids), results, &Result::experts);
    deal(values_of(record.weights), results, &Result::weights);
  } else {
    experts_->forward(batch, workspace);
  }
  check_call(workspace, "a call of " + std::to_string(count) + " tokens");

  const Contents contents = contents_of(output);
  EXPECT_TRUE(contents.gaps_intact) << "a call of " << count << " tokens wrote outside its output";
  deal(contents.values, results, &Result::output);
  return results;
}

}  // namespace moiety::test
