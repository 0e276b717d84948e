// The input's sections are the model's config.json, adapter_config.json, and a listing of the adapter's tensors.
// The trainers' side files may follow, and a listing of KTransformers' file.
#include "formats/formats.hpp"
#include "formats/model/layer_spec.hpp"
#include "harness.hpp"

namespace moiety::fuzz {
namespace {

void check_fits(const Adapter& adapter, const formats::ModelSpec& model) {
  for (int index = 0; index < kTargets; ++index) {
    const auto target = static_cast<Target>(index);
    const Lora& lora = adapter[target];
    if (!lora.defined()) continue;
    const formats::MatrixShape shape = model.shape_of({target}).value();
    require(lora.a.shape[2] == shape.in && lora.b.shape[1] == shape.out && lora.a.shape[1] == lora.b.shape[2]);
    for (const TensorView& factor : {lora.a, lora.b}) {
      require(factor.shape[0] == 1 || factor.shape[0] == model.count_of(target));
    }
  }
}

}  // namespace

void fuzz(std::string_view input) {
  const std::size_t choice = input.size();  // of the overrides, and of what else to try
  write_file("config.json", take_section(input));
  const std::string_view config = take_section(input);
  write_file("adapter_config.json", config);
  const bool by_mlx = formats::contains(config, "fine_tune_type");
  write_file(by_mlx ? "adapter_model.safetensors" : "adapters.safetensors", {});
  write_tensors(by_mlx ? "adapters.safetensors" : "adapter_model.safetensors", take_section(input));
  for (const char* name : {"automodel_peft_config.json", "kt_adapter_manifest.json", "additional_config.json"}) {
    write_file(name, take_section(input));
  }
  write_file("fused_expert_lora.safetensors", {});
  if (!input.empty()) write_tensors("fused_expert_lora.safetensors", input);

  AdapterLayout layout;
  if (choice % 5 == 0) layout = {AdapterLayout::Orientation::kSwapped, AdapterLayout::Columns::kGroupedByExpert};
  attempt([&] {
    const formats::LayerSpec spec = formats::layer_spec(formats::read_model_spec(folder()), 1);
    check_fits(formats::load_adapter(folder(), spec, layout).adapter, spec.model);
  });
  if (choice % 2 == 0) attempt_inspect(choice % 4 == 0 ? folder() : "");
}

}  // namespace moiety::fuzz
