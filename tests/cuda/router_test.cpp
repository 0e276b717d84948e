// The CUDA router against the reference's, without a layer around it.
#include "backends/cuda/route/router.hpp"

#include <algorithm>
#include <limits>
#include <set>

#include "backends/backends.hpp"
#include "core/runtime.hpp"
#include "core/text.hpp"
#include "cuda/gpu.hpp"
#include "cuda/tables.hpp"

namespace moiety::test {
namespace {

constexpr DType kFloats[] = {DType::kBF16, DType::kF16, DType::kF32};

// On the host.
struct Case {
  RouterConfig config{.scoring = Scoring::kPlain};
  RouterWeights weights;
  int top_k = 8;
  TensorView input;
  TensorView logits;
  AdapterChoice choice;
  std::vector<Lora> router_adapters;
  std::vector<Lora> gate_adapters;
  bool wants_routing = true;

  Case rows(std::int64_t begin, std::int64_t count) const {
    Case part = *this;
    for (TensorView* view : {&part.input, &part.logits, &part.choice.ids}) {
      if (view->defined()) *view = view->slice(0, begin, count);
    }
    return part;
  }
};

struct Result {
  Routing routing;
  TensorView shared_weights;
  std::shared_ptr<FaultFlags> faults;
};

bool is_close(float actual, float expected) { return std::abs(actual - expected) <= 2e-5F * (1 + std::abs(expected)); }

class RouterTest : public BackendTest {
 protected:
  Case random_case(std::int64_t tokens, std::int64_t experts, std::int64_t hidden, DType input = DType::kBF16,
                   DType weight = DType::kBF16) {
    return {.weights = {tensors.random(weight, {experts, hidden}, 1 / std::sqrt(static_cast<float>(hidden)))},
            .top_k = static_cast<int>(std::min<std::int64_t>(experts, 8)),
            .input = tensors.random(input, {tokens, hidden})};
  }

  // Slots with both adapters, with one of them, and with ranks up to the limit.
  void add_gate_and_adapters(Case& test, DType dtype = DType::kBF16) {
    const auto [experts, hidden] = std::pair(test.weights.weight.shape[0], test.weights.weight.shape[1]);
    test.weights.shared_gate = tensors.random(dtype, {1, hidden}, 1 / std::sqrt(static_cast<float>(hidden)));
    for (const auto& [router_rank, gate_rank] :
         {std::pair(16, 3), {0, 8}, {1, 0}, {hidden < 300 ? kMaxRank : 37, 20}}) {
      test.router_adapters.push_back(padded_lora(tensors, dtype, 1, experts, router_rank, hidden));
      test.gate_adapters.push_back(padded_lora(tensors, dtype, 1, 1, gate_rank, hidden));
    }
    test.choice.ids = tensors.random_ids({test.input.shape[0]}, -1, 3);
  }

  Result run(const Case& test, Device on) {
    Tensors scratch;
    const std::int64_t tokens = test.input.shape[0];
    const int slots = static_cast<int>(test.router_adapters.size());
    const RouterProblem problem{.device = on,
                                .config = test.config,
                                .weights = scratch.to(on, LayerWeights{test.weights}).router,
                                .top_k = test.top_k,
                                .threads = 4,
                                .max_adapters = slots,
                                .max_rank = kMaxRank,
                                .adapter_dtype = test.weights.shared_gate.dtype};
    const auto router = on == Device() ? reference_backend().prepare_router(problem) : cuda::make_router(problem);
    Result result{.faults = runtime_of(on).make_fault_flags()};
    if (test.wants_routing) {
      result.routing = {tensors.dirty(tokens % 2 == 0 ? DType::kI32 : DType::kI64, {tokens, test.top_k}, on),
                        tensors.dirty(DType::kF32, {test.top_k, tokens}, on).transpose(0, 1)};
    }
    if (test.weights.shared_gate.defined()) result.shared_weights = tensors.dirty(DType::kF32, {tokens}, on);
    const std::size_t bytes = router->workspace_bytes(tokens);
    router->route({.input = scratch.to(on, test.input),
                   .logits = scratch.to(on, test.logits),
                   .routing = result.routing,
                   .shared_weights = result.shared_weights,
                   .slots = slots > 0 ? lookup_on(scratch, on, test.choice, tokens, slots) : SlotLookup(),
                   .router_factors = slots > 0 ? table_on(scratch, on, test.router_adapters) : nullptr,
                   .shared_gate_factors = slots > 0 ? table_on(scratch, on, test.gate_adapters) : nullptr,
                   .faults = result.faults.get(),
                   .workspace = {scratch.dirty(DType::kU8, {static_cast<std::int64_t>(bytes)}, on).data, bytes}});
    synchronize(on);
    return result;
  }

  // Where the logits are computed, two that nearly tie may swap. With plain scores the weights then still agree.
  testing::AssertionResult agrees(const Case& test) {
    const Result actual = run(test, device());
    const Result expected = run(test, {});
    if (actual.shared_weights.defined()) {
      const double error = token_error(actual.shared_weights, expected.shared_weights);
      if (error > 1e-4) return testing::AssertionFailure() << "a shared weight is off by " << error;
    }
    int swaps_left = test.logits.defined() ? 0 : 1;
    for (std::int64_t token = 0; test.wants_routing && token < test.input.shape[0]; ++token) {
      const auto ids = [&](const Result& result) { return ids_of(result.routing.ids.select(0, token)); };
      const auto weights = [&](const Result& result) { return values_of(result.routing.weights.select(0, token)); };
      if (std::ranges::equal(weights(actual), weights(expected), is_close) &&
          (ids(actual) == ids(expected) || swaps_left-- > 0)) {
        continue;
      }
      const auto show = [&](const Result& result) {
        return testing::PrintToString(ids(result)) + " with weights " + testing::PrintToString(weights(result));
      };
      return testing::AssertionFailure() << "token " << token << " has " << show(actual) << "\nnot " << show(expected);
    }
    return testing::AssertionSuccess();
  }

  // Rows of `whole`, from `begin`, against `part` run alone.
  void expect_same_bits(const Result& whole, std::int64_t begin, const Case& part) {
    const std::int64_t count = part.input.shape[0];
    SCOPED_TRACE(text("{} tokens from {}", count, begin));
    const Result alone = run(part, device());
    EXPECT_EQ(ids_of(whole.routing.ids.slice(0, begin, count)), ids_of(alone.routing.ids));
    EXPECT_TRUE(identical(whole.routing.weights.slice(0, begin, count), alone.routing.weights));
    if (!whole.shared_weights.defined()) return;
    EXPECT_TRUE(identical(whole.shared_weights.slice(0, begin, count), alone.shared_weights));
  }

  // The same values, with the columns two apart and the start off 16 bytes.
  TensorView scattered(const TensorView& matrix) {
    const TensorView view =
        tensors.dirty(matrix.dtype, {matrix.shape[0], 2 * matrix.shape[1] + 1}).slice(1, 1, matrix.shape[1], 2);
    copy(view, matrix);
    return view;
  }
};

TEST_P(RouterTest, MultipliesAtAnySize) {
  struct Size {
    std::int64_t tokens, experts, hidden;
  };
  for (const auto [tokens, experts, hidden] :
       {Size{1, 128, 2048}, {3, 1, 1}, {17, 60, 100}, {33, 9, 1032}, {2, 32, 7168}, {70, 1024, 72}}) {
    EXPECT_TRUE(agrees(random_case(tokens, experts, hidden))) << text("T={} E={} H={}", tokens, experts, hidden);
  }
}

TEST_P(RouterTest, GivesATokenTheSameBitsInAnyBatchAndLayout) {
  for (const DType input : kFloats) {
    for (const DType weight : kFloats) {
      SCOPED_TRACE(text("{} input, {} weights", name_of(input), name_of(weight)));
      // Long enough for the tiled kernel, and no size fills its last tile.
      Case test = random_case(269, 203, input == weight ? 2120 : 1096, input, weight);
      test.top_k = kMaxTopK;
      add_gate_and_adapters(test, input == DType::kF16 ? input : DType::kBF16);
      const Result whole = run(test, device());
      expect_same_bits(whole, 77, test.rows(77, 1));
      expect_same_bits(whole, 100, test.rows(100, 64));
      Case last = test.rows(259, 10);
      EXPECT_TRUE(agrees(last));
      last.input = scattered(last.input);
      expect_same_bits(whole, 259, last);
    }
  }
}

TEST_P(RouterTest, ReadsWeightsByTheirStrides) {
  Case test = random_case(5, 20, 136);
  add_gate_and_adapters(test);
  test.weights.weight = tensors.clone(test.weights.weight.transpose(0, 1), DType::kBF16).transpose(0, 1);
  test.weights.shared_gate = scattered(test.weights.shared_gate);
  EXPECT_TRUE(agrees(test));
}

TEST_P(RouterTest, SelectsAsTheReferenceDoes) {
  struct Size {
    int experts, top_k, groups, top_groups;
  };
  for (const auto [experts, top_k, groups, top_groups] :
       {Size{8, 2, 4, 2}, {32, 32, 1, 1}, {160, 6, 8, 3}, {256, 8, 8, 4}, {384, 1, 1, 1}, {1024, 32, 128, 5}}) {
    for (const Scoring scoring : {Scoring::kSoftmax, Scoring::kTopKSoftmax, Scoring::kSigmoid, Scoring::kPlain,
                                  Scoring::kSparseMixer, Scoring::kSqrtSoftplus}) {
      for (int variant = 0; variant < 6; ++variant) {
        Case test = random_case(6, experts, 1);
        test.top_k = top_k;
        test.logits = tensors.random(variant < 2 ? DType::kF32 : kFloats[variant % 3], {6, experts}, 1.5F);
        if (variant % 2 == 1) test.logits = scattered(test.logits);
        test.config = {.scoring = scoring, .renormalize = variant % 2 == 1 && scoring != Scoring::kPlain};
        test.config.jitter = 0.1F;
        if (variant == 2) {
          test.config.soft_cap = 3;
          test.weights.bias = tensors.random(DType::kF32, {experts}, 0.5F);
        }
        if (variant >= 3) {
          test.config.groups = groups;
          test.config.top_groups = top_groups;
          test.config.group_score = variant == 3 ? GroupScore::kMax : GroupScore::kTopTwoSum;
        }
        if (variant == 1 || variant == 5) test.weights.expert_scale = tensors.random(DType::kBF16, {experts});
        if (variant == 5) test.weights.selection_bias = tensors.random(DType::kF16, {experts}, 0.2F);
        ASSERT_TRUE(agrees(test)) << text("E={} k={} scoring {} variant {}", experts, top_k, static_cast<int>(scoring),
                                          variant);
      }
    }
  }
}

TEST_P(RouterTest, GivesTiesToTheLowerId) {
  Case test = random_case(1, 200, 1);
  test.top_k = 4;
  test.logits = tensors.filled(DType::kF32, {1, 200}, -1);
  for (const int expert : {199, 70, 38, 6}) fill(test.logits.slice(1, expert, 1), expert % 4 == 2 ? -0.0F : 0.0F);
  EXPECT_EQ(ids_of(run(test, device()).routing.ids), (Shape{6, 38, 70, 199}));
  test.config.groups = 50;
  test.config.top_groups = 2;
  EXPECT_EQ(ids_of(run(test, device()).routing.ids), (Shape{6, 38, 4, 5}));
}

TEST_P(RouterTest, KeepsTheOrderOfScoresThatUnderflowAndDoesNotDivideZeroByZero) {
  Case test = random_case(1, 4, 1);
  test.top_k = 2;
  test.config = {.scoring = Scoring::kSigmoid, .renormalize = true};
  test.logits = tensors.floats({1, 4}, {-123, -122, -120, -121});
  const Routing routing = run(test, device()).routing;
  EXPECT_EQ(ids_of(routing.ids), (Shape{2, 3}));
  EXPECT_EQ(values_of(routing.weights), (std::vector<float>{0, 0}));
}

TEST_P(RouterTest, GivesRowsThatAreNotFiniteValidIdsAndKeepsThemToThemselves) {
  for (const std::int64_t tokens : {9, 900}) {
    Case test = random_case(tokens, 72, 64);
    test.config = {.scoring = Scoring::kSoftmax, .groups = 8, .top_groups = 2, .group_score = GroupScore::kTopTwoSum};
    add_gate_and_adapters(test);
    fill(test.input.select(0, 0), std::numeric_limits<float>::quiet_NaN());
    fill(test.input.select(0, 1).select(0, 3), std::numeric_limits<float>::infinity());
    const Result result = run(test, device());
    for (const std::int64_t token : {0, 1}) {
      const Shape ids = ids_of(result.routing.ids.select(0, token));
      const std::set<std::int64_t> distinct(ids.begin(), ids.end());
      EXPECT_TRUE(distinct.size() == ids.size() && *distinct.begin() >= 0 && *distinct.rbegin() < 72)
          << testing::PrintToString(ids);
    }
    expect_same_bits(result, 2, test.rows(2, 7));
  }
}

TEST_P(RouterTest, AppliesAdaptersHoweverTheyAreChosen) {
  Case test = random_case(20, 40, 100);
  add_gate_and_adapters(test);
  EXPECT_TRUE(agrees(test)) << "by token";
  test.choice = {.seg_indptr = tensors.ids({6}, {1, 4, 4, 9, 13, 18}),
                 .req_to_lora = tensors.ids({5}, {3, 1, 0, 2, 1}, DType::kI64),
                 .enabled = tensors.ids({3}, {1, 1, 0}),
                 .ranks = tensors.ids({4}, {5, 8, 1, 300})};
  EXPECT_TRUE(agrees(test)) << "by request";
  test.logits = tensors.random(DType::kBF16, {20, 40});
  EXPECT_TRUE(agrees(test)) << "with given logits";
  test.wants_routing = false;
  EXPECT_TRUE(agrees(test)) << "the shared gate alone";
}

TEST_P(RouterTest, FlagsAWildAdapterId) {
  Case test = random_case(4, 16, 64);
  add_gate_and_adapters(test);
  test.choice.ids = tensors.ids({4}, {-1, 0, -1, -1});
  const Result expected = run(test, device());
  EXPECT_EQ(expected.faults->take(), 0U);
  Case wild = test;
  wild.choice.ids = tensors.ids({4}, {4, 0, -2, std::int64_t{1} << 32}, DType::kI64);
  const Result result = run(wild, device());
  EXPECT_EQ(result.faults->take(), kBadAdapterId);
  EXPECT_TRUE(spoils_only(result.routing.weights, expected.routing.weights, {0, 2, 3}));
}

MOIETY_ON_BACKENDS(RouterTest, "cuda");

}  // namespace
}  // namespace moiety::test
