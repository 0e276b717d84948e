#include "bench/bench.hpp"

#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "bench/check.hpp"
#include "bench/gradient_check.hpp"
#include "bench/linear.hpp"
#include "bench/report.hpp"
#include "bench/suites.hpp"
#include "bench/timing.hpp"
#include "moiety/error.hpp"
#include "support/rig.hpp"

namespace moiety::bench {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

const char* const kTiny = "8x2x64x32";
// No test depends on the times, and flushing a server's caches before each would take most of a minute.
constexpr std::size_t kHostBytes = 32 << 20;

TEST(Floor, CountsWhatIsHitOnceAndWorkForEachPair) {
  const Shape shape = Shape::parse("4x2x100x10");  // an expert has 3000 values, and its factors 5280
  const std::vector<std::int32_t> experts{0, 1, 1, 3, 1, 0, 0, 1};
  const std::vector<std::int32_t> adapters{5, 5, -1, 2};
  const Rates slow_memory{10, 1e9};
  const Rates slow_arithmetic{1e9, 10};
  EXPECT_DOUBLE_EQ(floor_us(shape, {DType::kBF16}, slow_memory, experts, adapters), 2 * (3 * 3000 + 5 * 5280) / 10.0);
  EXPECT_DOUBLE_EQ(floor_us(shape, {DType::kF32}, slow_memory, experts, adapters), 4 * (3 * 3000 + 5 * 5280) / 10.0);
  EXPECT_DOUBLE_EQ(floor_us(shape, {DType::kBF16}, slow_arithmetic, experts, adapters),
                   2 * (8 * 3000 + 6 * 5280) / 10.0);
}

TEST(Floor, CountsPackedCodesAndTheirScales) {
  const auto bytes = [](const char* name, std::int64_t in) { return WeightKind::called(name)->bytes(256, in); };
  EXPECT_EQ(bytes("int4", 1024), 256 * (512 + 2 * 8));
  EXPECT_EQ(bytes("int4", 2880), 256 * (1440 + 2 * 45));
  EXPECT_EQ(bytes("int8", 1024), 256 * (1024 + 2 * 8));
  EXPECT_EQ(bytes("fp8", 1024), 256 * 1024 + 4 * 2 * 8);
  EXPECT_EQ(bytes("mxfp4", 1024), 256 * (512 + 32));
  EXPECT_EQ(bytes("nvfp4", 1024), 256 * (512 + 64));
  const std::vector<std::int32_t> zero{0};
  EXPECT_DOUBLE_EQ(floor_us(Shape::parse("1x1x256x256"), *WeightKind::called("int4"), {1, 1e9}, zero, zero),
                   3 * bytes("int4", 256) + 2 * 3 * 16 * 512);
}

TEST(Floor, OnAGpuFp8WeightsMultiplyAtTheFp8RateAndAdaptersDoNot) {
  const Shape shape = Shape::parse("4x1x100x10");
  const std::vector<std::int32_t> zero{0};
  const Rates rates{.bytes_per_us = 1e9, .operations_per_us = 10, .fp8_operations_per_us = 30};
  EXPECT_DOUBLE_EQ(floor_us(shape, *WeightKind::called("fp8", DeviceKind::kCuda), rates, zero, zero), 200 + 1056);
  EXPECT_DOUBLE_EQ(floor_us(shape, *WeightKind::called("fp8"), rates, zero, zero), 600 + 1056);
}

TEST(Floor, FollowsRanksAndCountsSharedFactorsOnce) {
  const Shape shape = Shape::parse("4x2x100x10");
  const std::vector<std::int32_t> experts{0, 1, 1, 2, 3, -1};
  const std::vector<std::int32_t> adapters{0, 0, 1};
  const std::vector<AdapterForm> forms{{2, true}, {5}};  // 600 shared and 60 for each expert; 1650 for each
  EXPECT_DOUBLE_EQ(floor_us(shape, {}, {2, 1e9}, experts, adapters, forms), 4 * 3000 + 600 + 3 * 60 + 1650);
  EXPECT_DOUBLE_EQ(floor_us(shape, {}, {1e9, 2}, experts, adapters, forms), 5 * 3000 + 2 * 600 + 4 * 60 + 1650);
}

TEST(Timing, TakesTurnsAndIgnoresAnOutlier) {
  std::string order;
  const std::array<Timer, 2> timers{[&] { return (order += 'a').size() == 1 ? 900.0 : 1.0; },
                                    [&] { return order += 'b', 2.0; }};
  EXPECT_THAT(interleaved_medians(timers, 3), ElementsAre(1, 2));
  EXPECT_EQ(order, "abbaab");
}

TEST(Report, GivesNoTimeForAFailedCase) {
  const Report report{"a \"GPU\"", "bf16", {1, 1}, {{"a", 1, 8, 2, 1}, {"b", 1, 8, 8, 1}, {"c", 1, 8, 1, 1, "x\ny"}}};
  EXPECT_FALSE(report.complete());
  std::ostringstream out;
  print_json(report, out);
  const auto json = nlohmann::json::parse(out.str());
  EXPECT_EQ(json["device"], "a \"GPU\"");
  EXPECT_TRUE(json["rows"][2]["time_us"].is_null());
  EXPECT_EQ(json["rows"][2]["error"], "x\ny");
  EXPECT_EQ(json["geometric_means"][0]["time_over_floor"], 4);
  print_table(report, out);
  EXPECT_THAT(out.str(), HasSubstr("8 adapters: 4.000 times the floor (geometric mean of 2)"));
  EXPECT_THAT(out.str(), HasSubstr("FAILED: x"));
}

TEST(Request, IsRefusedWithTheReason) {
  const std::pair<Request, const char*> requests[] = {
      {{.suite = "all"},
       "suite: expected standard, costs, traffic, adapters, slabs, dispatch, linear or training, got 'all'"},
      {{.suite = "linear", .shapes = {"64x32+"}}, "or sizes as INxOUT+OUT, got '64x32+'"},
      {{.shapes = {"llama"}}, "got 'llama'"},
      {{.shapes = {"8x2x64"}}, "got '8x2x64'"},
      {{.shapes = {"2x4x64x32"}}, "at most E"},
      {{.shapes = {"1024x2x1000000x1000000"}}, "GB free"},
      {{.tokens = {0}}, "tokens: expected 1 to"},
      {{.weights = "int3"}, "'int3' is not supported"},
      {{.device = {DeviceKind::kCuda}, .weights = "f32"}, "'f32' is not supported on cuda:0"},
      {{.threads = -1}, "threads"},
      {{.every_tile = true}, "only a GPU"}};
  for (const auto& entry : requests) {
    std::ostringstream out;
    EXPECT_THAT([&] { return run(entry.first, out, out); }, ThrowsMessage<Error>(HasSubstr(entry.second)));
    EXPECT_EQ(out.str(), "");
  }
}

class OnDevice : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (GetParam() == std::string("cuda")) {
      if (!test::has_gpu()) GTEST_SKIP() << "no GPU that this build can use";
      device_ = Device::best();
    }
    // Without cuBLAS, so that its stand-in is tested too.
    machine_ = device_.kind == DeviceKind::kCpu ? host_machine(1, kHostBytes) : cuda_machine(device_.index, false);
  }

  Request costs_of(const char* shape, const std::vector<std::int64_t>& tokens, const char* weights) const {
    return {.device = device_,
            .suite = "costs",
            .shapes = {shape},
            .tokens = tokens,
            .weights = weights,
            .threads = 1,
            .most_host_bytes = kHostBytes};
  }

  // Checks the experts, given a batch that `spoil` has changed.
  void check(void (*spoil)(Batch&)) const {
    const Model model(*machine_, Shape::parse(kTiny), {DType::kBF16});
    Experts experts = model.experts();
    const Batches batches(model, 16, model.load_adapters(experts.adapters()));
    last_slots = batches[batches.count - 1].adapters.ids;
    checked_timer(model, batches, experts.workspace_bytes(16), [&](Batch batch, Workspace workspace, Stream stream) {
      spoil(batch);
      experts.forward(batch, workspace, stream);
    });
  }

  static inline TensorView last_slots;
  Device device_;
  std::unique_ptr<Machine> machine_;
};

TEST_P(OnDevice, TheCheckPassesARightResult) {
  EXPECT_NO_THROW(check([](Batch&) {}));
}

TEST_P(OnDevice, TheCheckCatchesDroppedAdapters) {
  EXPECT_THAT([&] { check([](Batch& batch) { batch.adapters = {}; }); },
              ThrowsMessage<Error>(HasSubstr("wrong result: the output of token 0")));
}

TEST_P(OnDevice, TheCheckCatchesAdaptersThatOutliveTheirCall) {
  const auto keep_ids = [](Batch& batch) {
    if (!batch.adapters.ids.defined()) batch.adapters.ids = last_slots;
  };
  EXPECT_THAT([&] { check(keep_ids); }, ThrowsMessage<Error>(HasSubstr("wrong result: the adapter's effect")));
}

TEST_P(OnDevice, TheCheckCatchesAnUnwrittenRow) {
  const auto drop_a_token = [](Batch& batch) {
    for (TensorView* view :
         {&batch.input, &batch.routing.ids, &batch.routing.weights, &batch.adapters.ids, &batch.output}) {
      *view = view->slice(0, 0, 15);
    }
  };
  EXPECT_THAT([&] { check(drop_a_token); }, ThrowsMessage<Error>(HasSubstr("never written")));
}

TEST_P(OnDevice, TheCheckPassesEachQuantisedKind) {
  for (const char* name : {"int4", "int8", "fp8", "mxfp4", "nvfp4"}) {
    const Model model(*machine_, Shape::parse("4x2x192x64"), *WeightKind::called(name, device_.kind));
    Experts experts = model.experts();
    const Batches batches(model, 3, model.load_adapters(experts.adapters()));
    EXPECT_NO_THROW(checked_timer(model, batches, experts)) << name;
  }
}

TEST_P(OnDevice, SaysWhatGaveTheFp8Rate) {
  const WeightKind kind = *WeightKind::called("fp8", DeviceKind::kCuda);
  EXPECT_TRUE(Model(*machine_, Shape::parse(kTiny), kind).options().fp8_activations);
  const Report report{.rates = measure_rates(*machine_, kind)};
  EXPECT_EQ(report.rates.fp8_operations_per_us, 2 * report.rates.operations_per_us);
  EXPECT_THAT(heading_of(report), HasSubstr("twice the bf16 rate"));
  std::ostringstream out;
  print_json(report, out);
  EXPECT_EQ(nlohmann::json::parse(out.str())["fp8_source"], report.rates.fp8_source);
}

TEST_P(OnDevice, ActOrderDiffersByExpertAndIsSharedByGateAndUp) {
  const Model model = Model(*machine_, Shape::parse("2x2x256x256"), *WeightKind::called("int4")).with_act_order();
  const TensorView index = model.weights().up.quantization.group_index;
  EXPECT_TRUE(model.weights().gate.quantization.group_index == index);
  const auto first = download<std::int32_t>(index.select(0, 0), machine_->stream());
  EXPECT_NE(first, download<std::int32_t>(index.select(0, 1), machine_->stream()));
  EXPECT_EQ(std::ranges::count(first, 1), 128);
}

TEST_P(OnDevice, TimesActOrderForInt4) {
  std::ostringstream out;
  ASSERT_TRUE(run(costs_of("2x1x256x256", {1}, "int4"), out, out)) << out.str();
  EXPECT_THAT(out.str(), HasSubstr("act-order, with adapters"));
}

TEST_P(OnDevice, MeasuresRates) {
  const Rates rates = machine_->measure_rates(DType::kF16);
  EXPECT_TRUE(std::isnormal(rates.bytes_per_us));
  EXPECT_TRUE(std::isnormal(rates.operations_per_us));
  RecordProperty("matrix_source", rates.matrix_source);
  RecordProperty("operations_per_us", std::to_string(rates.operations_per_us));
}

TEST_P(OnDevice, AFloorFollowsTheRatesDuringItsCase) {
  EXPECT_EQ(machine_->rate_timers(DType::kBF16) != nullptr, device_.kind == DeviceKind::kCpu);
  const Model model(*machine_, Shape::parse("2x2x16x8"), {});
  double byte_us = 0;
  const RateTimers timers{[&] { return byte_us; }, [] { return 1e-9; }};
  std::ostringstream progress;
  Results results{.report = {.rates = {1, 1}}, .progress = progress, .rate_timers = &timers};
  for (const double each : {2.0, 5.0}) {
    byte_us = each;
    results.report.rows.clear();
    measure_floors(model, std::array<std::int64_t, 1>{1}, results);
    EXPECT_DOUBLE_EQ(results.report.rows.at(0).floor_us, 2 * model.shape().expert_bytes({}) * each);
  }
}

TEST_P(OnDevice, RunsEveryMeasurement) {
  std::ostringstream out;
  std::ostringstream progress;
  Request request = costs_of(kTiny, {1, 5}, "fp16");
  request.json = true;
  ASSERT_TRUE(run(request, out, progress)) << progress.str();
  const auto json = nlohmann::json::parse(out.str());
  EXPECT_EQ(json["suite"], "costs");
  ASSERT_EQ(json["rows"].size(), 4);
  const auto& row = json["rows"][3];
  EXPECT_EQ(row["shape"], kTiny);
  EXPECT_EQ(row["weights"], "fp16");
  EXPECT_EQ(row["tokens"], 5);
  EXPECT_EQ(row["adapters"], 8);
  EXPECT_GT(row["time_us"], 0);
  EXPECT_GT(row["floor_us"], 0);
  std::set<std::string> names;
  for (const auto& cost : json["costs"]) names.insert(cost["name"].get<std::string>());
  EXPECT_THAT(names, ElementsAre("256 slots", "idle pool", "replace", "routing", "routing, with adapters"));
}

TEST_P(OnDevice, TimesEachWayOfALinear) {
  std::ostringstream progress;
  Results results{{.suite = "linear"}, progress};
  const DenseShape shape = dense_shapes({"128x64+32"})[0];
  for (const char* weights : {"bf16", "int4"}) {
    measure_linear(*machine_, shape, *WeightKind::called(weights), std::array{std::int64_t{20}}, results);
  }
  ASSERT_TRUE(results.report.complete()) << progress.str();
  std::ostringstream out;
  print_json(results.report, out);
  const auto means = nlohmann::json::parse(out.str())["geometric_means"];
  ASSERT_EQ(means.size(), device_.kind == DeviceKind::kCuda ? 3 : 2);
  double product = 1;
  for (const Cost& cost : results.report.costs) {
    if (cost.name == "add_update") product *= cost.time_us / cost.baseline_us;
  }
  EXPECT_EQ(means[0]["name"], "add_update");
  EXPECT_NEAR(means[0]["time_over_baseline"].get<double>() / std::sqrt(product), 1, 1e-4);
  EXPECT_EQ(dense_shapes({"qwen3", "dsv3-o"}).size(), 3);
}

TEST_P(OnDevice, DrawsUnevenRoutes) {
  const Model model(*machine_, Shape::parse("64x2x8x8"), {});
  const auto busiest = [&](Traffic::Routes routes) {
    const auto ids =
        download<std::int32_t>(Batches(model, 500, {}, {.routes = routes})[0].routing.ids, machine_->stream());
    std::vector<int> rows(64);
    for (std::size_t i = 0; i < ids.size(); ++i) rows[ids[i]] += ids[i] != ids[i ^ 1] ? 1 : 1000;
    return std::ranges::max(rows);
  };
  EXPECT_LT(busiest(Traffic::kUniform), 40);
  EXPECT_NEAR(busiest(Traffic::kZipf), 190, 40);
  EXPECT_EQ(busiest(Traffic::kSameExperts), 500);
}

TEST_P(OnDevice, TimesTrafficAndSlabsAgainstTheirTargets) {
  const Model model(*machine_, Shape::parse("2x2x16x8"), {});
  std::ostringstream progress;
  Results results{{.rates = {1, 1}}, progress, true};
  const bool was_forced = std::getenv("MOIETY_CUDA_TILE") != nullptr;
  for (const auto measure : {measure_routes, measure_adapter_kinds, measure_requests, measure_capped, measure_slabs}) {
    measure(model, std::array<std::int64_t, 1>{3}, results);
  }
  ASSERT_TRUE(results.report.complete()) << progress.str();
  std::ostringstream out;
  print_json(results.report, out);
  const auto rows = nlohmann::json::parse(out.str())["rows"];
  ASSERT_EQ(rows.size(), 15);
  EXPECT_EQ(rows[3]["adapters"], 64);
  EXPECT_EQ(rows[14]["traffic"], "capacity 4096, FP8 input");
  EXPECT_EQ(rows[0].contains("tiles"), device_.kind == DeviceKind::kCuda);
  EXPECT_EQ(std::getenv("MOIETY_CUDA_TILE") != nullptr, was_forced);
  const auto& measured = results.report.rows;
  EXPECT_DOUBLE_EQ(measured[0].target_us, 1.3 * measured[0].floor_us + 12);
  EXPECT_DOUBLE_EQ(measured[14].target_us, 1.25 * measured[11].floor_us) << "the capacity is no part of the floor";
}

TEST_P(OnDevice, SweepsTheAdaptersNumberAndRank) {
  std::ostringstream progress;
  Results results{{.rates = {1, 1}}, progress};
  measure_adapter_sweep(Model(*machine_, Shape::parse("2x2x16x8"), {}), std::array<std::int64_t, 1>{3}, results);
  ASSERT_TRUE(results.report.complete()) << progress.str();
  const std::vector<Row>& rows = results.report.rows;
  ASSERT_EQ(rows.size(), 12);
  EXPECT_EQ(rows[0].adapters, 0);
  EXPECT_EQ(rows[7].adapters, 64);
  EXPECT_EQ(rows[11].traffic, "rank 128");
  EXPECT_DOUBLE_EQ(rows[11].floor_us - rows[0].floor_us, 8 * (rows[4].floor_us - rows[0].floor_us));
}

TEST_P(OnDevice, TimesTrainingAgainstTwiceTheForwardsFloor) {
  for (const char* weights : {"bf16", "int4"}) {
    std::ostringstream progress;
    Results results{{.rates = {1, 1}}, progress};
    const Model model(*machine_, Shape::parse(kTiny), *WeightKind::called(weights));
    measure_training(model, std::array<std::int64_t, 1>{16}, results);
    measure_floors(model, std::array<std::int64_t, 1>{16}, results);
    ASSERT_TRUE(results.report.complete()) << progress.str();
    const std::vector<Row>& rows = results.report.rows;
    EXPECT_EQ(rows[0].adapters, 1);
    EXPECT_DOUBLE_EQ(rows[1].floor_us, 2 * rows[3].floor_us);
    EXPECT_EQ(rows[1].saved_bytes, 16 * 2 * 2 * 32 * 2);
  }
}

TEST_P(OnDevice, TheCheckCatchesEachWrongGradient) {
  const Model model(*machine_, Shape::parse(kTiny), {DType::kBF16});
  Experts experts = model.experts();
  const Batches batches(model, 16, std::span<const int>(model.load_adapters(experts.adapters())).first(1));
  const Batch batch = batches[batches.count - 1];
  test::Tensors tensors;
  const auto like = [&](const TensorView& view) { return tensors.dirty(DType::kF32, test::shape_of(view), device_); };
  AdapterGradients adapter{experts.adapters().ids().front()};
  for (const Target target : {Target::kGate, Target::kUp, Target::kDown}) {
    adapter.factors[target] = {like(model.adapter(0)[target].a), like(model.adapter(0)[target].b)};
  }
  const Gradients gradients{tensors.to(device_, tensors.random(DType::kBF16, {16, 64})),
                            like(batch.input),
                            like(batch.routing.weights),
                            {},
                            {&adapter, 1}};
  const Workspace workspace =
      tensors.workspace(experts.workspace_bytes(16) + experts.backward_workspace_bytes(16), device_);
  const Saved saved =
      experts.forward_for_backward(batch, tensors.workspace(experts.saved_bytes(16), device_), workspace);
  const auto check_without = [&](const std::vector<TensorView>& zeroed) {
    check_gradients(model, batches, gradients, [&] {
      synchronize(device_, machine_->stream());
      experts.backward(saved, batch, gradients, workspace);
      for (const TensorView& view : zeroed) test::fill(view, 0);
      synchronize(device_);
    });
  };
  const Lora& up = adapter.factors[Target::kUp];
  EXPECT_NO_THROW(check_without({}));
  EXPECT_THAT([&] { check_without({gradients.input}); }, ThrowsMessage<Error>(HasSubstr("of the input")));
  EXPECT_THAT([&] { check_without({gradients.routing_weights}); }, ThrowsMessage<Error>(HasSubstr("a routing weight")));
  EXPECT_THAT([&] { check_without({up.a}); }, ThrowsMessage<Error>(HasSubstr("up's A, against that of its B")));
  EXPECT_THAT([&] { check_without({up.a, up.b}); }, ThrowsMessage<Error>(HasSubstr("of up's A gives 0")));
}

TEST_P(OnDevice, ChecksAndTimesPacking) {
  std::ostringstream progress;
  Results results{{.rates = {1, 1}}, progress};
  measure_packing(*machine_, Shape::parse("40x4x200x8"), DType::kBF16, std::array<std::int64_t, 1>{5}, results);
  ASSERT_TRUE(results.report.complete()) << progress.str();
  EXPECT_EQ(results.report.costs.size(), 18);
}

INSTANTIATE_TEST_SUITE_P(Bench, OnDevice, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace moiety::bench
