// Counts calls of operator new. Every tensor makes one, on any device, so the counts cover device memory too.
#include <atomic>
#include <cstdlib>
#include <new>

#include "layer/scene.hpp"

namespace {

std::atomic<std::int64_t> allocations;
std::atomic<std::int64_t> releases;

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(bytes);
}
[[gnu::noinline]] void* operator new(std::size_t bytes) {
  if (void* memory = operator new(bytes, std::nothrow)) return memory;
  throw std::bad_alloc();
}
[[gnu::noinline]] void operator delete(void* memory) noexcept {
  releases += memory != nullptr;
  std::free(memory);
}
[[gnu::noinline]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept { operator delete(memory); }

namespace moiety::test {
namespace {

template <class Action>
std::int64_t allocations_in(Action action) {
  const std::int64_t before = allocations;
  action();
  return allocations - before;
}

using Allocation = SceneTest;

TEST_P(Allocation, ForwardMakesNone) {
  for (const bool as_hooks : {false, true}) {
    for (const std::int64_t latent : {0, 64}) {
      options.adapters_as_hooks = as_hooks;
      set_scene({.shared_width = 64, .shared_gate = true, .latent = latent});
      LayerRig rig = make_layer();
      const TensorView x = tensors.to(device(), batch.input);
      const LayerBatch call{x, tensors.to(device(), in_turn({rig.layer.adapters().load(make_layer_adapter()), -1})), x};
      const LayerBatch shorter{.input = x.slice(0, 0, 5), .output = x.slice(0, 0, 5)};
      const Workspace workspace = tensors.workspace(rig.layer.workspace_bytes(16), device());
      EXPECT_GT(allocations_in([&] { rig.layer.reserve(16); }), 0);
      EXPECT_EQ(allocations_in([&] { rig.layer.forward(call, workspace); }), 0);
      EXPECT_EQ(allocations_in([&] { rig.layer.forward(call); }), 0);
      EXPECT_EQ(allocations_in([&] { rig.layer.forward(shorter); }), 0);
      synchronize(device());
    }
  }
}

TEST_P(Allocation, BackwardMakesNone) {
  for (const std::int64_t latent : {0, 64}) {
    set_scene({.shared_width = 64, .shared_gate = true, .latent = latent});
    LayerRig rig = make_layer();
    const Layer& layer = rig.layer;
    const Adapter adapter = make_layer_adapter();
    AdapterGradients wanted{rig.layer.adapters().load(adapter)};
    wanted.factors[Target::kDown].b = tensors.dirty(DType::kF32, shape_of(adapter[Target::kDown].b), device());
    const TensorView x = tensors.to(device(), batch.input);
    const TensorView y = tensors.clone(x, x.dtype, device());
    const LayerBatch call{x, tensors.to(device(), in_turn({wanted.id, -1})), y};
    const LayerGradients gradients{.output = y, .input = tensors.clone(x, x.dtype, device()), .adapters = {&wanted, 1}};
    const Workspace memory = tensors.workspace(layer.saved_bytes(16), device());
    const Workspace workspace =
        tensors.workspace(std::max(layer.workspace_bytes(16), layer.backward_workspace_bytes(16)), device());
    const auto step = [&] {
      layer.backward(layer.forward_for_backward(call, memory, workspace), call, gradients, workspace);
    };
    EXPECT_EQ(allocations_in(step), 0);
    synchronize(device());
  }
}

TEST_P(Allocation, AThousandSwapsUseTheNewValuesAndNoMoreMemory) {
  set_scene({.experts = 4, .hidden = 32, .width = 16}, 2);
  options.threads = 1;
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  const Batch call{tensors.to(device(), batch.input), tensors.to(device(), batch.routing),
                   tensors.to(device(), in_turn({0})), tensors.dirty(DType::kF32, {2, 32}, device())};
  const Workspace workspace = tensors.workspace(rig.experts.workspace_bytes(2), device());

  // Three of one size, which overwrite each other, and one of another.
  std::vector<Adapter> adapters;
  std::vector<TensorView> expected;
  for (const int rank : {8, 8, 8, 16}) {
    const Adapter adapter = make_adapter(rank);
    ExpertsRig fresh = make_rig();
    expected.push_back(tensors.clone(fresh.run(using_adapters({fresh.experts.adapters().load(adapter)})), DType::kF32));
    adapters.push_back(tensors.to(device(), adapter));
  }
  const auto swap = [&](int count) {
    for (int step = 0; step < count; ++step) {
      pool.replace(0, adapters[step % 4]);
      rig.experts.forward(call, workspace);
      ASSERT_TRUE(same_bits(call.output, expected[step % 4])) << "step " << step;
      ASSERT_EQ(pool.bytes(), pool.bytes_for(adapters[step % 4]));
    }
  };
  swap(4);
  const std::int64_t live = allocations - releases;
  swap(1000);
  EXPECT_EQ(allocations - releases, live);
  if (device().kind == DeviceKind::kCpu) {
    EXPECT_EQ(allocations_in([&] { pool.replace(0, adapters[3]); }), 0);
  }
}

MOIETY_ON_EVERY_BACKEND(Allocation);

}  // namespace
}  // namespace moiety::test
