// Runs one token twice in a batch, on a GPU if there is one: without an adapter, and with one.
//   layer_cpp tests/cases/qwen3_moe/model 1 tests/cases/qwen3_moe/adapters/fused_r4
#include <cstdio>
#include <moiety/moiety.hpp>
#include <vector>

using moiety::DType;

int main(int argc, char** argv) try {
  if (argc != 4) {
    std::fprintf(stderr, "usage: %s MODEL LAYER ADAPTER\n", argv[0]);
    return 2;
  }
  moiety::Layer layer = moiety::Layer::load(argv[1], std::stoi(argv[2]));
  const std::vector<std::int32_t> adapter_ids{-1, layer.load_adapter(argv[3]).id};

  const std::int64_t hidden = layer.weights().router.weight.shape[1];
  std::vector<float> values(2 * hidden);
  for (std::int64_t i = 0; i < hidden; ++i) values[i] = values[hidden + i] = static_cast<float>(i % 5 - 2);
  const auto host_rows = moiety::TensorView::contiguous(values.data(), DType::kF32, {}, {2, hidden});

  const moiety::Tensor rows(DType::kF32, layer.device(), {2, hidden});
  const moiety::Tensor ids(DType::kI32, layer.device(), {2});
  moiety::copy(rows, host_rows);
  moiety::copy(ids, moiety::TensorView::contiguous(adapter_ids.data(), DType::kI32, {}, {2}));
  layer.forward({.input = rows, .adapters = {.ids = ids}, .output = rows});
  moiety::copy(host_rows, rows);
  std::printf("base %.2f, adapted %.2f\n", values[0], values[hidden]);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
