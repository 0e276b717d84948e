// The input's sections are config.json, a listing of tensors, and perhaps a shard index.
#include "core/groups.hpp"
#include "core/weight_reader.hpp"
#include "formats/formats.hpp"
#include "formats/model/dense.hpp"
#include "formats/model/model_spec.hpp"
#include "harness.hpp"
#include "moiety/inspect.hpp"

// The last weight reaches the end of every tensor of its format.
static void read_last(const moiety::Projection& projection) {
  volatile const float last =
      moiety::WeightReader(projection).value(projection.experts() - 1, projection.out() - 1, projection.in() - 1);
  static_cast<void>(last);
}

void moiety::fuzz::fuzz(std::string_view input) {
  write_file("config.json", take_section(input));
  const std::string_view listing = take_section(input);
  write_file("model.safetensors.index.json", input);
  write_file(input.empty() ? "shard" : "model.safetensors", {});
  write_tensors(input.empty() ? "model.safetensors" : "shard", listing);

  attempt([] { files_for_layer(folder(), 1); });
  attempt([] {
    const formats::LoadedLayer layer = formats::load_layer({.folder = folder(), .index = 1});
    const ExpertWeights& routed = layer.weights.routed;
    require(routed.experts() == layer.weights.router.weight.shape[0]);
    require(routed.up.out() == routed.width() && routed.up.in() == routed.hidden());
    read_last(routed.up);
    require(layer.config.experts.top_k >= 1 && layer.config.experts.top_k <= routed.experts());
  });
  attempt([] {
    const Cut last{2, 3, 32};
    const formats::ModelSpec model = formats::read_model_spec(folder());
    if (model.width < last.count || (model.shared_width > 0 && model.shared_width < last.count)) return;
    const formats::LoadedLayer part = formats::load_layer({.folder = folder(), .index = 1, .slices = {last, last}});
    const Projection& down = part.weights.routed.down;
    require(down.in() == last.of(model.width).count && part.weights.routed.up.out() == down.in());
    require(!down.quantized() || is_valid_group_size(down.quantization.group_size, down.in()));
    read_last(down);
  });
  attempt([] {
    formats::StoredModel stored(folder());
    formats::read_dense_weights(stored, DType::kBF16, 1);
  });
  attempt_inspect();
}
