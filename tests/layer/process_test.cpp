// Forks and exits, while other threads are inside a layer.
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <thread>

#include "core/fork.hpp"
#include "layer/scene.hpp"

namespace moiety::test {
namespace {

class Process : public SceneTest {
 protected:
  Process() { options.threads = 2; }

  /// The status of a child that runs `work`, and is killed if it hangs.
  static int in_child(const std::function<bool()>& work) {
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child == 0) {
      alarm(20);
      _exit(work() ? 0 : 1);
    }
    int status = 0;
    waitpid(child, &status, 0);
    return status;
  }

  LayerBatch call_with(const Shape& ids) {
    return {batch.input, in_turn(ids), tensors.dirty(DType::kF32, shape_of(batch.input))};
  }
};

TEST_P(Process, AForkedChildHasWholeAdaptersAndFreeLocks) {
  LayerRig rig = make_layer();
  AdapterPool& pool = rig.layer.adapters();
  const std::array adapters{make_layer_adapter(), make_layer_adapter()};
  const LayerBatch own = call_with({0});
  std::vector<TensorView> expected;
  for (const Adapter& adapter : adapters) {
    pool.replace(0, adapter);
    expected.push_back(rig.run({own.input, own.adapters}));
  }
  const std::jthread serving([&, call = call_with({0})](const std::stop_token& stop) {
    while (!stop.stop_requested()) rig.layer.forward(call);
  });
  const std::jthread swapping([&](const std::stop_token& stop) {
    for (int round = 0; !stop.stop_requested(); ++round) pool.replace(0, adapters[round % 2]);
  });
  for (int child = 0; child < 10; ++child) {
    rig.layer.forward(own);  // so that this thread has OpenMP's workers
    ASSERT_EQ(in_child([&] {
                rig.layer.forward(own);
                const bool whole = same_bits(own.output, expected[0]) || same_bits(own.output, expected[1]);
                pool.replace(0, adapters[1]);
                rig.layer.forward(own);
                return whole && same_bits(own.output, expected[1]);
              }),
              0);
  }
}

TEST_P(Process, AForkedChildDoesNotWaitForAnObjectThatAnotherThreadIsMaking) {
  std::atomic<int> step = 0;
  const auto maker = [&] {
    return process_wide([&] {
      if (step.exchange(1) != 0) return 2;
      while (step != 2) std::this_thread::yield();
      return 1;
    });
  };
  const std::jthread first(maker);
  while (step == 0) std::this_thread::yield();
  EXPECT_EQ(in_child([&] { return maker() == 2; }), 0);
  step = 2;
}

TEST_P(Process, MayEndWhileAThreadCallsAndChangesALayer) {
  const auto end_while_busy = [&] {
    auto* rig = new LayerRig(make_layer());
    static std::atomic<int> rounds = 0;
    std::thread([rig, call = call_with({0}), adapter = make_layer_adapter()] {
      for (;; ++rounds) {
        rig->layer.adapters().replace(0, adapter);
        rig->layer.forward(call);
      }
    }).detach();
    while (rounds == 0) std::this_thread::yield();
    std::exit(0);
    return false;
  };
  for (int child = 0; child < 5; ++child) ASSERT_EQ(in_child(end_while_busy), 0);
}

MOIETY_ON_BACKENDS(Process, "cpu");

}  // namespace
}  // namespace moiety::test
