// The input's sections are config.json, a listing of tensors, and perhaps a shard index.
#include "core/weight_reader.hpp"
#include "formats/formats.hpp"
#include "harness.hpp"
#include "moiety/inspect.hpp"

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
    // The last weight reaches the end of every tensor of its format.
    volatile const float last =
        WeightReader(routed.up).value(routed.experts() - 1, routed.width() - 1, routed.hidden() - 1);
    static_cast<void>(last);
    require(layer.config.experts.top_k >= 1 && layer.config.experts.top_k <= routed.experts());
  });
  attempt_inspect();
}
