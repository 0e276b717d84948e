#include <algorithm>
#include <atomic>
#include <thread>

#include "layer/scene.hpp"

namespace moiety::test {
namespace {

class Threads : public SceneTest {
 protected:
  Threads() {
    // ThreadSanitizer cannot see OpenMP's barriers.
    options.threads = 1;
    set_scene({.experts = 4, .hidden = 32, .width = 16, .shared_width = 16, .shared_gate = true}, 6);
  }
};

TEST_P(Threads, ForwardsAtOnceEachSeeOneWholeAdapterWhileItIsSwapped) {
  LayerRig rig = make_layer();
  AdapterPool& pool = rig.layer.adapters();
  const LayerBatch call{tensors.to(device(), batch.input), tensors.to(device(), in_turn({0, 0, -1}))};
  std::vector<Adapter> adapters;
  std::vector<TensorView> expected;
  for (const int rank : {8, 8, 16}) {
    pool.replace(0, adapters.emplace_back(tensors.to(device(), make_layer_adapter(rank))));
    expected.push_back(rig.run(call));
  }

  std::atomic<int> forwards = 0;
  std::atomic<int> mixed = 0;
  const auto run_forwards = [&](const std::stop_token& stop, bool own_workspace) {
    Tensors own;
    LayerBatch own_call = call;
    own_call.output = own.dirty(DType::kF32, shape_of(call.input), device());
    const Workspace workspace = own.workspace(rig.layer.workspace_bytes(6), device());
    while (!stop.stop_requested()) {
      own_workspace ? rig.layer.forward(own_call, workspace) : rig.layer.forward(own_call);
      mixed += std::ranges::none_of(expected, [&](const TensorView& one) { return same_bits(own_call.output, one); });
      ++forwards;
    }
  };
  {
    std::vector<std::jthread> threads;
    for (const bool own_workspace : {true, true, false, false}) threads.emplace_back(run_forwards, own_workspace);
    std::jthread other_changes([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        const int id = pool.load(adapters[0]);
        mixed += pool.ids().size() != 2;
        pool.unload(id);
        rig.layer.weights_changed();
      }
    });
    // The forwards never pause, so this ends only if they cannot starve a swap.
    for (int swaps = 0; swaps < 150 || forwards < 300; ++swaps) pool.replace(0, adapters[swaps % 3]);
  }
  EXPECT_EQ(mixed, 0);
}

TEST_P(Threads, LoadsAtOnceTakeDifferentSlots) {
  LayerRig rig = make_layer();
  const Adapter adapter = make_layer_adapter();
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i) {
      threads.emplace_back([&] {
        for (int load = 0; load < 25; ++load) rig.layer.adapters().load(adapter);
      });
    }
  }
  EXPECT_EQ(rig.layer.adapters().ids().size(), 100U);
}

MOIETY_ON_EVERY_BACKEND(Threads);

}  // namespace
}  // namespace moiety::test
