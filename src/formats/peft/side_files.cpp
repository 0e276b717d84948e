#include "formats/peft/side_files.hpp"

#include "formats/io/limits.hpp"
#include "formats/io/settings.hpp"

namespace moiety::formats {
namespace {

void read_automodel(const Settings& config, SideFiles& side) {
  side.by_automodel = true;
  side.experts_share_rank = config.flag("moe_rank_scaling");
  constexpr std::string_view kLayout = "paramwrapper_layout";
  if (!config.has(kLayout)) return;
  side.swapped = config.string(kLayout) == "peft-0.18";
  if (!*side.swapped && config.string(kLayout) != "peft-0.19.1") config.reject(kLayout, "peft-0.18 or peft-0.19.1");
}

// Its kernels have a rank and an alpha of their own, which need not be PEFT's.
void read_ktransformers(const Settings& manifest, SideFiles& side) {
  const Settings lora = manifest.section("lora");
  if (!lora.has("alpha")) return;
  const std::int64_t rank = lora.integer("rank", 1, kMaxSize);
  side.ktransformers = {rank, lora.number("alpha", 0) / static_cast<double>(rank)};
}

void read_swift(const Settings& config, SideFiles& side) { side.by_swift = config.mentions("lorap_lr_ratio"); }

struct SideFile {
  std::string_view name;
  void (*read)(const Settings&, SideFiles&);
};

constexpr SideFile kSideFiles[] = {{"automodel_peft_config.json", read_automodel},
                                   {"kt_adapter_manifest.json", read_ktransformers},
                                   {"additional_config.json", read_swift}};

}  // namespace

SideFiles read_side_files(Folder& folder) {
  SideFiles side;
  for (const auto& [name, read] : kSideFiles) {
    if (!folder.has(name)) continue;
    const File& file = folder.open(name);
    read({*read_json(file), file.path()}, side);
  }
  return side;
}

}  // namespace moiety::formats
