// Pins the tile shapes that the benchmark's standard suite gets on an H100. A wrong choice changes no result, so only
// this test or a timing would show it. It needs no GPU.
#include "backends/cuda/experts/grouped/tile_choice.hpp"

#include <gmock/gmock.h>

namespace moiety::test {
namespace {

using testing::ElementsAre;

struct Model {
  std::int64_t experts;
  int top_k;
  std::int64_t hidden;
  std::int64_t width;
};

constexpr Model kQwen3{128, 8, 2048, 768};
constexpr Model kMixtral{8, 2, 4096, 14336};
constexpr Model kDeepSeekV3{256, 8, 7168, 256};
constexpr Model kGptOss{32, 4, 2880, 2880};

constexpr cuda::Gpu kHopper{cuda::Engine::kHopper, 132, 227 << 10};
constexpr cuda::Gpu kPortable{cuda::Engine::kPortable, 132, 227 << 10};

/// For 1, 16, 64, 256 and 4,096 tokens. As in the benchmark, FP8 weights go with FP8 activations.
std::vector<std::string_view> tiles_of(const Model& model, const cuda::Gpu& gpu, WeightFormat format,
                                       std::int64_t block_rows = 128) {
  // The choice reads only the sizes, so one value stands for every tensor.
  std::uint16_t value = 0;
  const auto projection = [&](std::int64_t out, std::int64_t in) {
    return Projection{.weight = TensorView::contiguous(&value, DType::kBF16, {}, {model.experts, out, in}),
                      .quantization = {.format = format, .in = in, .block_rows = block_rows}};
  };
  const Projection up = projection(model.width, model.hidden);
  const Problem problem{.config = {.top_k = model.top_k},
                        .routed = {up, up, projection(model.hidden, model.width)},
                        .fp8_activations = format == WeightFormat::kFp8};
  std::vector<std::string_view> names;
  for (const std::int64_t tokens : {1, 16, 64, 256, 4096}) {
    const Batch batch{.input = TensorView::contiguous(&value, DType::kBF16, {}, {tokens, model.hidden})};
    const cuda::Load load = cuda::expected_load(problem, batch);
    names.push_back(cuda::kTileShapes[cuda::choose_tile_shape(problem, load.most_rows, load.pairs, gpu)].name);
  }
  return names;
}

TEST(TileChoice, OfPlainWeights) {
  for (const Model& model : {kQwen3, kMixtral, kDeepSeekV3, kGptOss}) {
    EXPECT_THAT(tiles_of(model, kHopper, WeightFormat::kPlain),
                ElementsAre("16x128", "16x128", "128x128", "128x128", "144x256"));
  }
}

TEST(TileChoice, WithManyExperts) {
  for (const Model& model : {kQwen3, kDeepSeekV3}) {
    EXPECT_THAT(tiles_of(model, kHopper, WeightFormat::kInt4),
                ElementsAre("q32x256", "q32x256", "q32x256", "q32x256", "q144x256"));
    EXPECT_THAT(
        tiles_of(model, kHopper, WeightFormat::kFp8),
        ElementsAre("f32x128", "f32x128", "f32x128", "f32x128", model.experts == 128 ? "f128x256" : "f144x128"));
    EXPECT_THAT(tiles_of(model, kPortable, WeightFormat::kPlain),
                ElementsAre("p32x128", "p32x128", "p32x128", "p32x128", "p128x256"));
    EXPECT_THAT(tiles_of(model, kPortable, WeightFormat::kInt4),
                ElementsAre("p32x128", "p32x128", "p32x128", "p32x128", "p96x128"));
  }
}

TEST(TileChoice, WithFewExperts) {
  for (const Model& model : {kMixtral, kGptOss}) {
    EXPECT_THAT(tiles_of(model, kHopper, WeightFormat::kInt4),
                ElementsAre("q32x256", "q32x256", "q32x256", "q96x256", "q144x256"));
    EXPECT_THAT(tiles_of(model, kHopper, WeightFormat::kFp8),
                ElementsAre("f32x128", "f32x128", "f32x128", "f144x128", "f128x256"));
    EXPECT_EQ(tiles_of(model, kHopper, WeightFormat::kFp8, 1).back(), "f144x128") << "with a scale for each row";
    EXPECT_THAT(tiles_of(model, kPortable, WeightFormat::kPlain),
                ElementsAre("p32x128", "p32x128", "p32x128", "p96x128", "p128x256"));
    EXPECT_THAT(tiles_of(model, kPortable, WeightFormat::kInt4),
                ElementsAre("p32x128", "p32x128", "p32x128", "p96x128", "p96x128"));
  }
}

}  // namespace
}  // namespace moiety::test
