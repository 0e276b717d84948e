// Device memory as the driver counts it, so no other process may use the GPU meanwhile.
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "backends/cuda/experts/describe.hpp"
#include "backends/cuda/experts/grouped/work_sizes.hpp"
#include "core/text.hpp"
#include "cuda/scene.hpp"
#include "support/quantized.hpp"
#include "support/variable.hpp"

namespace moiety::test {
namespace {

// A qwen3_moe checkpoint of zeros, in a sparse file. Returns the bytes of its weights.
std::int64_t write_checkpoint(const std::filesystem::path& folder, int experts, int hidden, int width) {
  std::filesystem::create_directories(folder);
  std::ofstream(folder / "config.json") << text(
      R"({{"model_type": "qwen3_moe", "num_hidden_layers": 1, "num_experts": {}, "num_experts_per_tok": 8,
           "hidden_size": {}, "moe_intermediate_size": {}, "norm_topk_prob": true}})",
      experts, hidden, width);
  std::string header = "{";
  std::int64_t bytes = 0;
  const auto add = [&](const std::string& name, std::int64_t rows, std::int64_t columns) {
    const std::int64_t end = bytes + 2 * rows * columns;
    header +=
        text(R"("model.layers.0.mlp.{}.weight": {{"dtype": "BF16", "shape": [{}, {}], "data_offsets": [{}, {}]}},)",
             name, rows, columns, bytes, end);
    bytes = end;
  };
  add("gate", experts, hidden);
  for (int expert = 0; expert < experts; ++expert) {
    add(text("experts.{}.gate_proj", expert), width, hidden);
    add(text("experts.{}.up_proj", expert), width, hidden);
    add(text("experts.{}.down_proj", expert), hidden, width);
  }
  header.back() = '}';
  const std::uint64_t size = header.size();
  const std::filesystem::path file = folder / "model.safetensors";
  std::ofstream(file, std::ios::binary).write(reinterpret_cast<const char*>(&size), sizeof(size)) << header;
  std::filesystem::resize_file(file, sizeof(size) + size + bytes);
  return bytes;
}

class MemoryTest : public BackendTest {};

TEST_P(MemoryTest, ALayerTakesItsWeightsAndAtMostFivePercentMore) {
  const std::filesystem::path folder = std::filesystem::temp_directory_path() / text("moiety-memory-{}", getpid());
  const std::int64_t weights = write_checkpoint(folder, 32, 2048, 768);
  LoadOptions options;
  options.device = device();
  const LayerBatch batch{.input = tensors.to(device(), tensors.random(DType::kBF16, {1, 2048})),
                         .output = tensors.dirty(DType::kBF16, {1, 2048}, device())};
  Layer::load(folder, 0, options).forward(batch);  // loads the kernels

  const std::int64_t before = device_bytes_in_use();
  Layer layer = Layer::load(folder, 0, options);
  std::filesystem::remove_all(folder);
  layer.forward(batch);
  const std::int64_t used = device_bytes_in_use() - before;
  EXPECT_GT(used, weights * 95 / 100);
  EXPECT_LE(used, weights * 105 / 100);
  EXPECT_LE(static_cast<std::int64_t>(layer.bytes()), weights * 105 / 100);
}

TEST_P(MemoryTest, StaysFlatOverAThousandSwaps) {
  const LayerWeights weights = random_layer(tensors, kSceneSizes);
  LayerRig rig(backend(), kSceneConfig, weights);
  const FixedBatch fixed(tensors, rig.layer, 2);
  copy(fixed.batch.adapters.ids, tensors.ids({2}, {0, 0}));
  // Some swaps keep the size, and some change it.
  std::vector<Adapter> adapters;
  std::vector<TensorView> expected;
  for (const std::int64_t rank : {16, 16, 16, 8}) {
    adapters.push_back(tensors.to(device(), random_adapter(tensors, weights, rank)));
    rig.layer.adapters().replace(0, adapters.back());
    expected.push_back(tensors.clone(fixed.eager(rig), DType::kF32));
  }
  constexpr std::int64_t kSwaps = 1000;
  const TensorView outputs = tensors.dirty(DType::kF32, {kSwaps, 2, kSceneSizes.hidden}, device());

  std::int64_t settled = 0;
  for (std::int64_t swap = 0; swap < kSwaps; ++swap) {
    if (swap == std::ssize(adapters)) settled = device_bytes_in_use();
    rig.layer.adapters().replace(0, adapters[swap % adapters.size()], fixed.stream);
    LayerBatch batch = fixed.batch;
    batch.output = outputs.select(0, swap);
    rig.layer.forward(batch, fixed.workspace, fixed.stream);
  }
  constexpr std::int64_t kDriverPage = 2 << 20;
  EXPECT_LE(device_bytes_in_use(), settled + kDriverPage);
  const TensorView results = tensors.clone(outputs, DType::kF32);
  for (std::int64_t swap = 0; swap < kSwaps; ++swap) {
    ASSERT_TRUE(identical(results.select(0, swap), expected[swap % adapters.size()])) << "swap " << swap;
  }
}

TEST_P(MemoryTest, ASmallGpuRefusesAPoolThatItsPlanCannotCount) {
  const ScopedVariable small("MOIETY_CUDA_SHARED_KB", "99");
  const LayerWeights weights = random_layer(tensors, {.experts = 1024, .hidden = 8, .width = 8});
  const auto make = [&](int slots) { ExpertsRig("cuda-sm80", {.top_k = 1}, weights, {.max_adapters = slots}); };
  make(706);
  EXPECT_TRUE(throws(
      "allows a max_adapters of 706, not 707", [&] { make(707); }, ErrorCode::kUnsupported));
}

TEST_P(MemoryTest, ABackwardMeetsACapFarBelowTheUnpackedWeights) {
  constexpr std::size_t kCap = 2 << 20;  // gate and up would take 16 MiB
  LayerWeights weights = random_layer(tensors, {.experts = 64, .hidden = 256, .width = 256});
  encode_randomly(tensors, weights, {coding_called("int4")});
  const ExpertsRig rig(backend(), {.top_k = 2}, weights, {.max_adapters = 1, .max_workspace_bytes = kCap});
  EXPECT_LE(rig.experts.backward_workspace_bytes(4096), kCap);
}

// With one stage the results are right, but nothing loads while a block multiplies.
template <int Shape>
void expect_three_stages_in_99_kb() {
  for (const int packed_bytes : {0, 2176, 2432, 4224, 4480}) {
    cuda::ExpertsParams params{.rank_chunks_per_shrink = cuda::kMaxRankChunksPerShrink};
    params.sets[0].gemms[0] = {.k = 64, .cuts = {{.warpgroups = 2}}};
    if (packed_bytes > 0) params.sets[0].gemms[0].packed = {.codes = cuda::Codes::kInt8, .bytes = packed_bytes};
    cuda::size_stages(cuda::kTileShapes[Shape], 99 << 10,
                      cuda::grouped_kernel<DType::kBF16, Shape>().bytes_before_stages, params);
    EXPECT_GE(params.stages.count, 3) << cuda::kTileShapes[Shape].name << " with packed tiles of " << packed_bytes;
  }
}

TEST(PortableKernel, HasThreeStagesOnTheSmallestGpus) {
  expect_three_stages_in_99_kb<cuda::kP32x128>();
  expect_three_stages_in_99_kb<cuda::kP96x128>();
}

TEST(GatheredRows, AreRefusedPast64GiB) {
  const auto check = [](int tokens) {
    cuda::ExpertsParams params{.tokens = tokens};
    params.sets[cuda::kRouted].gemms[cuda::kUpPhase].input_pitch = 16 << 10;
    cuda::check_gathered_bytes(params);
  };
  check(4 << 20);
  EXPECT_TRUE(throws(
      "4194305 tokens take more than 64 GiB", [&] { check((4 << 20) + 1); }, ErrorCode::kUnsupported));
}

MOIETY_ON_BACKENDS(MemoryTest, "cuda");

}  // namespace
}  // namespace moiety::test
