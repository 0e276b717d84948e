#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/text.hpp"
#include "properties/gradients.hpp"

namespace moiety::test {
namespace {

TensorView bytes_of(Workspace memory, Device device) {
  return TensorView::contiguous(memory.data, DType::kU8, device, {static_cast<std::int64_t>(memory.bytes)});
}

// `rows` rows of `columns` values for each token.
std::vector<float> given_gradient(const Sample& sample, const Tokens& tokens, std::int64_t rows, std::int64_t columns) {
  std::vector<float> values;
  for (std::size_t token = 0; token < tokens.size(); ++token) {
    const std::vector<float>& source = sample.strangers[token].input;
    const bool spoiled = std::isnan(tokens[token].input[0]);
    for (std::int64_t i = 0; i < rows * columns; ++i) {
      values.push_back(spoiled ? std::numeric_limits<float>::quiet_NaN() : source[(i + i / columns) % source.size()]);
    }
  }
  return values;
}

// Room for the results of one backward, in the scenario's layout.
class Destinations {
 public:
  Destinations(const Scenario& scenario, Device device) : scenario_(scenario), device_(device) {}

  TensorView add(const std::string& name, const Shape& shape, int adapter = -1) {
    // Every other adapter has its experts interleaved in B, as PEFT has.
    const bool interleaved = adapter % 2 == 1 && name.ends_with(".b");
    Placed placed = make_placed(tensors_, device_, scenario_.output_dtype,
                                interleaved ? Shape{shape[1], shape[2], shape[0]} : shape, scenario_.call_layout);
    if (interleaved) placed.view = placed.view.transpose(0, 2).transpose(1, 2);
    results_.push_back({name, adapter, shape[0]});
    return places_.emplace_back(placed).view;
  }

  AdapterGradients add(int id, const Adapter& adapter, const Wanted& wanted) {
    AdapterGradients gradients{id};
    for (int target = 0; target < kTargets; ++target) {
      const Lora& lora = adapter.targets[target];
      if (!lora.defined()) continue;
      const std::string name(name_of(static_cast<Target>(target)));
      Lora& views = gradients.factors.targets[target];
      // An A that gate and up share has one gradient. With two scales it may have two.
      const Lora& previous = adapter.targets[std::max(target - 1, 0)];
      const bool shares_a = target > 0 && lora.a == previous.a && (lora.scale == previous.scale || id % 4 == 1);
      if (wanted.a)
        views.a = shares_a ? gradients.factors.targets[target - 1].a : add(name + ".a", shape_of(lora.a), id);
      if (wanted.b) views.b = add(name + ".b", shape_of(lora.b), id);
    }
    return gradients;
  }

  std::vector<Gradient> collect() {
    for (std::size_t i = 0; i < results_.size(); ++i) {
      Contents contents = contents_of(places_[i]);
      EXPECT_TRUE(contents.gaps_intact) << "the backward wrote outside the gradient of " << results_[i].name;
      results_[i].values = std::move(contents.values);
    }
    return std::move(results_);
  }

 private:
  const Scenario& scenario_;
  Device device_;
  Tensors tensors_;
  std::vector<Gradient> results_;
  std::vector<Placed> places_;
};

}  // namespace

TrainingStep::TrainingStep(Subject& subject, const Tokens& tokens) : subject_(subject) {
  const Scenario& scenario = subject.scenario_;
  const Device device = subject.device_;
  const std::int64_t count = std::ssize(tokens);
  const auto given = [&](const Shape& shape, std::int64_t rows) {
    const TensorView values = tensors_.floats(shape, given_gradient(subject.sample_, tokens, rows, shape.back()));
    return place(tensors_, device, values, scenario.input_dtype, scenario.call_layout).view;
  };
  Placed output;
  batch_ = subject.place_batch(tensors_, tokens, output);
  output_gradient_ = given(shape_of(output.view), scenario.config.no_combine ? scenario.config.top_k : 1);

  const std::optional<Layer>& layer = subject.layer_;
  const std::size_t bytes = layer ? layer->saved_bytes(count) : subject.experts_->saved_bytes(count);
  const Workspace memory = Subject::guarded(tensors_.workspace(bytes + Subject::kGuardBytes, device), bytes, device);
  const Workspace workspace = subject.prepare_workspace(subject.workspace_bytes(count), Scratch::kOnes);
  if (layer) {
    saved_ = layer->forward_for_backward({batch_.input, batch_.adapters, batch_.output}, memory, workspace);
    const Shape shape{count, scenario.sizes.experts};
    const TensorView logits = make_placed(tensors_, device, DType::kF32, shape, scenario.call_layout).view;
    layer->logits(saved_, logits);
    logits_ = values_of(logits);
    if (scenario.tokens % 2 == 0) logits_gradient_ = given(shape, 1);
  } else {
    saved_ = subject.experts_->forward_for_backward(batch_, memory, workspace);
  }
  subject.check_call(workspace, "the forward that saves");
  subject.check_call(memory, "the forward, in what it saves,");
  output_ = values_of(output.view);
  fill(output.view, std::numeric_limits<float>::quiet_NaN());
}

void TrainingStep::adopt_saved(const TrainingStep& other) {
  copy(bytes_of(saved_.memory, subject_.device_), bytes_of(other.saved_.memory, other.subject_.device_));
}

std::vector<Gradient> TrainingStep::backward(const Wanted& wanted, Scratch scratch) {
  const Sample& sample = subject_.sample_;
  const std::int64_t count = batch_.input.shape[0];
  Destinations results(subject_.scenario_, subject_.device_);
  const auto like = [&](bool asked, const char* name, const TensorView& view) {
    return asked && view.defined() ? results.add(name, shape_of(view)) : TensorView();
  };
  Gradients gradients{.output = output_gradient_,
                      .input = like(wanted.input, "input", batch_.input),
                      .routing_weights = like(wanted.weights, "routing weights", batch_.routing.weights),
                      .shared_weights = like(wanted.weights, "shared weights", batch_.shared_weights)};
  std::vector<AdapterGradients> adapters;
  for (int id = static_cast<int>(sample.adapters.size()) - 1; id >= 0; --id) {  // not in the order of their slots
    if (wanted.adapter.value_or(id) == id) adapters.push_back(results.add(id, sample.adapters[id], wanted));
  }
  gradients.adapters = adapters;

  const Workspace workspace = subject_.prepare_workspace(subject_.backward_workspace_bytes(count), scratch);
  if (subject_.layer_) {
    subject_.layer_->backward(
        saved_, {batch_.input, batch_.adapters},
        {.output = output_gradient_, .logits = logits_gradient_, .input = gradients.input, .adapters = adapters},
        workspace);
  } else {
    subject_.experts_->backward(saved_, batch_, gradients, workspace);
  }
  subject_.check_call(workspace, "the backward");
  return results.collect();
}

}  // namespace moiety::test
