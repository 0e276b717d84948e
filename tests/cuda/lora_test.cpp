// The kernel behind adapters as hooks, against the reference's loops.
#include "backends/cuda/lora/lora.hpp"

#include "backends/backends.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"
#include "cuda/gpu.hpp"
#include "cuda/tables.hpp"

namespace moiety::test {
namespace {

constexpr std::int64_t kTokens = 6;
constexpr std::int64_t kExperts = 3;

// On the host.
struct LoraCase {
  TensorView input;
  TensorView start;  // [T, k, 2 * out], of which the second half is updated
  Batch batch;
  std::vector<Lora> slots;
  DType dtype;
};

class LoraTest : public BackendTest {
 protected:
  LoraCase random_case(DType input, DType factors, std::int64_t in, std::int64_t out) {
    LoraCase test{.input = tensors.random(input, {kTokens, 2, in}),
                  .start = tensors.random(DType::kF32, {kTokens, 2, 2 * out}),
                  .batch = {.routing = random_routing(tensors, kTokens, 2, kExperts),
                            .adapters = {.ids = tensors.ids({kTokens}, {0, 1, 2, 3, -1, 3})}},
                  .dtype = factors};
    for (const std::int64_t rank : {16, 0, 1, 43}) {
      test.slots.push_back(padded_lora(tensors, factors, rank == 1 ? 1 : kExperts, out, rank, in));
    }
    return test;
  }

  TensorView run(const LoraCase& test, Device on) {
    const TensorView values = tensors.clone(test.start, DType::kF32, on);
    const std::int64_t out = values.shape[2] / 2;
    const Batch batch{.routing = tensors.to(on, test.batch.routing),
                      .expert_map = tensors.to(on, test.batch.expert_map)};
    const LoraUpdate update{
        .input = tensors.to(on, test.input),
        .values = values.slice(2, out, out),
        .input_weights = Strided(batch.routing.weights),
        .experts = ExpertLookup(batch, kExperts),
        .slots = lookup_on(tensors, on, test.batch.adapters, kTokens, static_cast<int>(test.slots.size())),
        .factors = table_on(tensors, on, test.slots),
        .factor_dtype = test.dtype,
        .faults = faults.get()};
    on == Device() ? reference_backend().add_lora(update) : cuda::add_lora(update);
    return values;
  }

  double error(const LoraCase& test) {
    const TensorView expected = run(test, {});
    return effect_error(run(test, device()), test.start, expected, test.start);
  }

  std::shared_ptr<FaultFlags> faults = has_gpu() ? runtime_of(device()).make_fault_flags() : nullptr;
};

TEST_P(LoraTest, AddsEachPairsTerm) {
  for (const DType factors : {DType::kBF16, DType::kF16}) {
    for (const DType input : {DType::kBF16, DType::kF16, DType::kF32}) {
      for (const auto& [in, out] : {std::pair(1288, 40), {99, 301}}) {
        EXPECT_LT(error(random_case(input, factors, in, out)), 1e-4)
            << text("{} input, {} factors, {} to {}", name_of(input), name_of(factors), in, out);
      }
    }
  }
}

TEST_P(LoraTest, FollowsTheMapTheRanksAndARepeatedInput) {
  LoraCase test = random_case(DType::kBF16, DType::kBF16, 64, 24);
  test.input = test.input.select(1, 0).repeat(1, 2);
  test.batch.expert_map = tensors.ids({kExperts}, {2, -1, 0});
  test.batch.adapters.ranks = tensors.ids({4}, {3, 0, 0, 9});
  EXPECT_LT(error(test), 1e-4);
  EXPECT_EQ(faults->take(), 0U);
  test.batch.routing = {};
  EXPECT_LT(error(test), 1e-4) << "without routing";
}

TEST_P(LoraTest, SpoilsAndFlagsPairsWithWildIds) {
  LoraCase test = random_case(DType::kBF16, DType::kBF16, 64, 24);
  test.batch.routing.ids = tensors.ids({kTokens, 2}, {0, -1, 1, 2, -1, 1, 2, -1, 0, 1, -1, 2});
  const TensorView expected = run(test, device());
  LoraCase wild = test;
  wild.batch.routing.ids = tensors.ids({kTokens, 2}, {0, 3, 1, 2, -7, 1, 2, 1 << 30, 0, 1, -1, 2});
  EXPECT_TRUE(spoils_only(run(wild, device()), expected, {0, 2, 3}));
  EXPECT_EQ(faults->take(), kBadExpertId);
  test.batch.adapters.ids = tensors.ids({kTokens}, {0, 4, 2, -9, -1, 3});
  EXPECT_TRUE(spoils_only(run(test, device()), expected, {1, 3}));
  EXPECT_EQ(faults->take(), kBadAdapterId);
}

MOIETY_ON_BACKENDS(LoraTest, "cuda");

}  // namespace
}  // namespace moiety::test
