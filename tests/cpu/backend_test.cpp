// What is particular to the cpu back end: its choice of kernels, its copies and its threads.
#include <omp.h>
#include <sched.h>

#include <atomic>
#include <cfenv>
#include <filesystem>
#include <fstream>
#include <map>

#include "backends/cpu/plan.hpp"
#include "core/threads.hpp"
#include "properties/engine.hpp"
#include "support/backends.hpp"

namespace moiety::test {
namespace {

class CpuBackend : public testing::Test {
 protected:
  Tensors tensors;
  ExpertsConfig config{.top_k = 2};
  LayerWeights weights = random_layer(tensors, {.experts = 4, .hidden = 100, .width = 70, .dtype = DType::kF32});
  Batch batch{.input = tensors.random(DType::kF32, {40, 100}), .routing = random_routing(tensors, 40, 2, 4)};
};

TEST_F(CpuBackend, TheVariableCapsTheInstructionSet) {
  const char* widest = nullptr;
  for (const cpu::Isa& isa : cpu::instruction_sets()) {
    if (isa.kernels != nullptr) widest = isa.name;
    const IsaCap cap(isa.name);
    EXPECT_STREQ(cpu::chosen_isa().name, widest);
  }
  const IsaCap none("");
  EXPECT_STREQ(cpu::chosen_isa().name, widest);
}

int requests_for_amx = 0;
std::span<const cpu::Isa> request_amx() {
  ++requests_for_amx;
  return cpu::instruction_sets();
}

TEST_F(CpuBackend, AsksForAmxOnlyIfTheVariableAllowsIt) {
  for (const auto& [name, requests] : {std::pair{"portable", 0}, {"avx2", 0}, {"avx512", 0}, {"amx", 1}, {"", 1}}) {
    const IsaCap cap(name);
    requests_for_amx = 0;
    cpu::chosen_isa(request_amx);
    EXPECT_EQ(requests_for_amx, requests) << name;
  }
}

TEST_F(CpuBackend, RefusesAnUnknownInstructionSet) {
  const IsaCap cap("avx3");
  EXPECT_TRUE(throws("MOIETY_CPU_ISA is 'avx3'", [&] { ExpertsRig("cpu", config, weights); }));
}

TEST_F(CpuBackend, ALayerKeepsItsInstructionSet) {
  if (cpu::instruction_sets()[1].kernels == nullptr) GTEST_SKIP() << "this processor has only one";
  const IsaCap wide("");
  ExpertsRig rig("cpu", config, weights);
  const TensorView before = rig.run(batch);
  const IsaCap narrow("portable");
  EXPECT_TRUE(same_bits(rig.run(batch), before));
  EXPECT_FALSE(same_bits(ExpertsRig("cpu", config, weights).run(batch), before));
}

TEST_F(CpuBackend, CopiesOnlyWeightsWhoseRowsAreStrided) {
  weights.routed.up.weight = tensors.random(DType::kF32, {4, 140, 103}, 0.1F).slice(1, 1, 70, 2).slice(2, 1, 100);
  EXPECT_EQ(ExpertsRig("cpu", config, weights).experts.copied_bytes(), 0U);

  TensorView& down = weights.routed.down.weight;
  down = tensors.random(DType::kF32, {4, 70, 100}, 0.1F).transpose(1, 2);
  ExpertsRig rig("cpu", config, weights);
  EXPECT_EQ(rig.experts.copied_bytes(), down.elements() * sizeof(float));
  copy(down, tensors.random(DType::kF32, {4, 100, 70}, 0.1F));
  rig.experts.weights_changed();
  EXPECT_LT(token_error(rig.run(batch), ExpertsRig("reference", config, weights).run(batch)), 1e-5);
}

TEST_F(CpuBackend, EveryThreadFollowsTheCallersFloatingPointMode) {
  batch = {.input = tensors.random(DType::kF32, {2000, 100}), .routing = random_routing(tensors, 2000, 2, 4)};
  ExpertsRig one("cpu", config, weights, {.threads = 1});
  ExpertsRig four("cpu", config, weights, {.threads = 4});
  const TensorView nearest = four.run(batch);
  std::fesetround(FE_TOWARDZERO);
  const TensorView alone = one.run(batch);
  const TensorView together = four.run(batch);
  std::fesetround(FE_TONEAREST);
  EXPECT_FALSE(same_bits(alone, nearest));
  EXPECT_TRUE(same_bits(alone, together));
  EXPECT_TRUE(same_bits(four.run(batch), nearest));
}

// With AMX, these outputs are too many for one thread's cache, so it streams them. Four threads do not.
TEST_F(CpuBackend, StreamedOutputsKeepTheirBits) {
  constexpr std::int64_t kTokens = 600;
  constexpr std::int64_t kExperts = 12;
  weights = random_layer(tensors, {.experts = kExperts});
  batch = {.input = tensors.random(DType::kBF16, {kTokens, 256}),
           .routing = random_routing(tensors, kTokens, 2, kExperts)};
  ExpertsRig one("cpu", config, weights, {.threads = 1});
  ExpertsRig four("cpu", config, weights, {.threads = 4});
  EXPECT_TRUE(same_bits(one.run(batch), four.run(batch)));
}

TEST_F(CpuBackend, TheWorkspaceStopsGrowingWithTheBatch) {
  const ExpertsRig rig("cpu", config, weights);
  EXPECT_EQ(rig.experts.workspace_bytes(1'000'000), rig.experts.workspace_bytes(1000));
  EXPECT_EQ(rig.experts.backward_workspace_bytes(1'000'000), rig.experts.backward_workspace_bytes(3000));
}

// The greatest share of a plan's cost that one of `tasks` equal ranges gets. Each panel must be visited once.
double greatest_share(const std::vector<std::int64_t>& ids, int top_k, std::int64_t tasks) {
  constexpr std::int64_t kPanels = 24;
  Tensors tensors;
  const std::int64_t pairs = std::ssize(ids);
  Arena arena(tensors.dirty(DType::kU8, {1 << 20}).data);
  cpu::Plan plan(arena, pairs);
  plan.build({0, pairs / top_k}, top_k, {{.routing = {tensors.ids({pairs / top_k, top_k}, ids)}}, kMaxExperts}, {});

  const std::int64_t total = plan.cost(kPanels);
  std::map<std::pair<std::int64_t, std::int64_t>, int> visits;
  std::int64_t greatest = 0;
  for (std::int64_t task = 0; task < tasks; ++task) {
    std::int64_t cost = 0;
    plan.visit(kPanels, total * task / tasks, total * (task + 1) / tasks,
               [&](const cpu::Tile& tile, std::int64_t column) {
                 cost += tile.cost();
                 for (const cpu::Pair& pair : tile.pairs) EXPECT_EQ((++visits[{pair.index, column}]), 1);
               });
    greatest = std::max(greatest, cost);
  }
  EXPECT_EQ(std::ssize(visits), pairs * kPanels);
  return static_cast<double>(greatest) / static_cast<double>(total);
}

TEST(CpuThreads, DoEachTaskOnceAlsoWithFewerThreadsThanAskedFor) {
  for (const int count : {0, 1, 3, 5, 7, 161, 5000}) {
    std::vector<std::atomic<int>> visits(count);
    const auto visit_all = [&] { cpu::parallel_for(5, count, [&](std::int64_t index) { ++visits[index]; }); };
    visit_all();
#pragma omp parallel num_threads(2)
#pragma omp single
    visit_all();
    EXPECT_EQ(std::count(visits.begin(), visits.end(), 2), count);
  }
}

TEST(CpuThreads, FollowTheAffinityMask) {
  cpu_set_t all;
  ASSERT_EQ(sched_getaffinity(0, sizeof(all), &all), 0);
  cpu_set_t one{};
  CPU_SET(sched_getcpu(), &one);
  const int wanted = omp_get_max_threads();
  omp_set_num_threads(4);
  ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  EXPECT_EQ(cpu::usable_threads(), 1);
  sched_setaffinity(0, sizeof(all), &all);
  omp_set_num_threads(wanted);
}

TEST(CpuThreads, KeepWithinTheQuotaOfEveryEnclosingCgroup) {
  const std::filesystem::path root = testing::TempDir() + "moiety_cgroups_" + std::to_string(getpid());
  const auto write = [&](const std::string& name, const char* content) {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << content;
    return cpu::threads_within_quota(16, root);
  };
  EXPECT_EQ(write("proc/self/cgroup", "0::/jobs/mine\n"), 16);
  EXPECT_EQ(write("sys/fs/cgroup/jobs/mine/cpu.max", "max 100000\n"), 16);
  EXPECT_EQ(write("sys/fs/cgroup/jobs/other/cpu.max", "100000 100000\n"), 16);
  EXPECT_EQ(write("sys/fs/cgroup/jobs/mine/cpu.max", "850000 100000\n"), 8);
  EXPECT_EQ(write("sys/fs/cgroup/jobs/cpu.max", "400000 100000\n"), 4);
  EXPECT_EQ(write("sys/fs/cgroup/cpu.max", "50000 100000\n"), 1);

  EXPECT_EQ(write("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/mine\n"), 16);
  write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n"), 16);
  EXPECT_EQ(write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "300000\n"), 3);
  std::filesystem::remove_all(root);
}

TEST(CpuPlan, SharesOutOneTokenAndOneHotExpert) {
  EXPECT_LE(greatest_share({3, 1, 4, 15, 9, 2, 6, 5}, 8, 64), 1.0 / 60);
  std::vector<std::int64_t> hot(400, 7);
  for (int expert = 0; expert < 60; ++expert) hot[expert] = expert;
  EXPECT_LE(greatest_share(hot, 1, 64), 1.0 / 40);  // a share, and at most one more panel of a full tile
}

}  // namespace
}  // namespace moiety::test
