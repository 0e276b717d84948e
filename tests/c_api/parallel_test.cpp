// Several ranks through the C interface.
#include <algorithm>
#include <barrier>
#include <cstring>
#include <thread>

#include "c_api/fixture.hpp"
#include "formats/io/safetensors.hpp"

namespace moiety::test {
namespace {

// Ranks as threads: each posts its messages, and copies those that are for it.
struct Threads {
  static constexpr int kRanks = 2;
  std::barrier<> all{kRanks};
  std::span<const moiety_message> posted[kRanks];

  struct Member {
    Threads& group;
    int rank;
  };

  static moiety_status exchange(void* user, const moiety_message* sends, std::size_t send_count,
                                const moiety_message* receives, std::size_t receive_count, moiety_stream /*stream*/,
                                std::int64_t* /*ticket*/) {
    auto& [group, rank] = *static_cast<Member*>(user);
    group.posted[rank] = {sends, send_count};
    group.all.arrive_and_wait();
    for (const moiety_message& to : std::span(receives, receive_count)) {
      std::memcpy(to.data, std::ranges::find(group.posted[to.peer], rank, &moiety_message::peer)->data, to.bytes);
    }
    group.all.arrive_and_wait();
    return MOIETY_OK;
  }
};

TEST(CParallel, TwoRanksOverATransportOfTheCallersGiveOneRanksOutput) {
  Tensors tensors;
  const TensorView input = tensors.random(DType::kF32, {kTokens, 64});
  const TensorView expected = tensors.dirty(DType::kF32, {kTokens, 64}, {});
  const TensorView output = tensors.dirty(DType::kF32, {kTokens, 64}, {});
  Layer::load(kModel, 1, {.device = Device(), .dtype = DType::kF32}).forward({.input = input, .output = expected});

  Threads group;
  const auto run_rank = [&](int rank) {
    Threads::Member member{group, rank};
    auto transport = fresh(moiety_transport_init);
    transport.user = &member;
    transport.rank = rank;
    transport.size = Threads::kRanks;
    transport.exchange = Threads::exchange;
    transport.all_reduce = [](void*, const moiety_tensor*, moiety_stream, std::int64_t*) -> moiety_status {
      return MOIETY_UNSUPPORTED;
    };
    moiety_communicator* communicator = nullptr;
    ASSERT_OK(moiety_communicator_create(&transport, &communicator));

    const std::int32_t placement[] = {7, 6, 5, 0, 1, 2, 3, 4, 7};
    const std::size_t placement_counts[] = {3, 6};
    auto parallel = fresh(moiety_parallel_init);
    parallel.expert_group = communicator;
    parallel.dispatcher = "all_to_all";
    parallel.placement = placement;
    parallel.placement_counts = placement_counts;
    auto options = fresh(moiety_options_init);
    options.parallel = &parallel;
    options.dtype = MOIETY_F32;
    options.threads = 1;
    moiety_layer* made = nullptr;
    ASSERT_OK(moiety_layer_load(kModel, 1, &options, &made));
    const Handle layer(made, moiety_layer_destroy);

    auto batch = fresh(moiety_batch_init);
    batch.input = to_c(input.slice(0, rank, rank == 0 ? 1 : kTokens - 1));
    batch.output = to_c(output.slice(0, rank, batch.input.shape[0]));
    moiety_pending_call* call = nullptr;
    ASSERT_OK(moiety_dispatch(made, &batch, nullptr, 0, nullptr, &call));
    ASSERT_OK(moiety_run_experts(call));
    ASSERT_OK(moiety_combine(call));
    moiety_saved saved;
    EXPECT_TRUE(fails(moiety_forward_for_backward(made, &batch, nullptr, 0, nullptr, 0, nullptr, &saved),
                      "no backward pass, as it spans several ranks", MOIETY_UNSUPPORTED));

    parallel.dispatcher = "standard";
    ASSERT_OK(moiety_layer_load(kModel, 1, &options, &made));
    const Handle reducing(made, moiety_layer_destroy);
    const Tensor unused(DType::kF32, {}, {kTokens, 64});
    batch.input = to_c(input);
    batch.output = to_c(unused.view());
    EXPECT_TRUE(
        fails(moiety_forward(made, &batch, nullptr, 0, nullptr), "all_reduce returned", MOIETY_COMMUNICATION_ERROR));
    EXPECT_TRUE(fails(moiety_communicator_check(communicator), "cannot be used again", MOIETY_COMMUNICATION_ERROR));
    moiety_communicator_destroy(communicator);
  };
  std::thread other(run_rank, 1);
  run_rank(0);
  other.join();
  EXPECT_LT(token_error(output, expected), 1e-5);
}

}  // namespace
}  // namespace moiety::test
