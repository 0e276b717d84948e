// No call gets another tenant's adapter or values, and no tenant's bad values reach another.
#include <cmath>
#include <set>

#include "backends/backends.hpp"
#include "layer/scene.hpp"
#include "moiety/detail/pool.hpp"
#include "support/case.hpp"
#include "support/quantized.hpp"
#include "support/variable.hpp"

namespace moiety::test {
namespace {

class Isolation : public SceneTest {
 protected:
  /// The host throws, and a GPU gives NaN.
  static bool is_refused(ExpertsRig& rig, const Batch& call) {
    if (device().kind == DeviceKind::kCpu) return throws("no adapter is loaded", [&] { rig.run(call); });
    return std::ssize(nan_rows(rig.run(call))) == call.input.shape[0] && rig.experts.take_faults() == kBadAdapterId;
  }

  /// The tokens that `in_turn` gives the first of `adapters` ids.
  Shape every(std::int64_t adapters) const {
    Shape rows;
    for (std::int64_t row = 0; row < batch.input.shape[0]; row += adapters) rows.push_back(row);
    return rows;
  }

  void expect_divergence_stays_with_its_owner() {
    ExpertsRig rig = make_rig();
    AdapterPool& pool = rig.experts.adapters();
    const Adapter diverging = tensors.to(device(), make_adapter(24));
    pool.replace(0, make_adapter(72));
    pool.attach(1, diverging);
    pool.attach(2, tensors.to(device(), make_adapter(8)));
    const Batch call = using_adapters({1, 0, -1, 2});
    const TensorView before = rig.run(call);
    ASSERT_EQ(nan_rows(before), Shape{});
    for (const Target target : {Target::kGate, Target::kUp, Target::kDown, Target::kSharedUp, Target::kSharedDown}) {
      // One rank of one row in every expert, which the second rank chunk holds.
      const TensorView in_a = diverging[target].a.slice(1, 19, 1).slice(2, 5, 1);
      const TensorView in_b = diverging[target].b.slice(1, 43, 1).slice(2, 19, 1);
      for (const auto& [values, bad] : {std::pair(in_a, NAN), {in_b, NAN}, {diverging[target].b, INFINITY}}) {
        const TensorView saved = tensors.clone(values, values.dtype);
        fill(values, bad);
        EXPECT_TRUE(spoils_only(rig.run(call), before, every(4))) << name_of(target) << ", " << bad;
        copy(values, saved);
      }
    }
    EXPECT_TRUE(same_bits(rig.run(call), before));
    pool.replace(1, diverging);
    pool.unload(2);
    pool.replace(2, {});
    const TensorView copied = rig.run(call);
    EXPECT_TRUE(same_bits(copied.slice(0, 0, 3), before.slice(0, 0, 3))) << "attaching must not change a bit";
  }
};

TEST_P(Isolation, AnOldIdNeverMeansALaterAdapter) {
  options.max_adapters = 3;
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  const Adapter adapter = make_adapter(4, {Target::kDown});
  const int resident = pool.load(adapter);
  const TensorView expected = rig.run(using_adapters({resident}));
  std::set<int> given{resident};
  for (int round = 0, last = pool.load(adapter); round < 40; ++round) {
    pool.unload(last);
    const int old = std::exchange(last, pool.load(adapter));
    given.insert(old);
    ASSERT_FALSE(given.contains(last));
    ASSERT_TRUE(is_refused(rig, using_adapters({old}))) << old;
    ASSERT_TRUE(same_bits(rig.run(using_adapters({last, resident})), expected)) << last;
  }
  for (const int old : given) EXPECT_EQ(is_refused(rig, using_adapters({old})), old != resident) << old;
}

TEST_P(Isolation, NamingAnOldIdLeavesTheAdapterInItsSlotAlone) {
  options.max_adapters = 2;
  for (const std::int64_t tokens : {1, 16, 200}) {
    set_scene({}, tokens);
    const std::vector<Adapter> adapters{make_adapter(16), make_adapter(32)};
    ExpertsRig fresh = make_rig();
    for (const Adapter& adapter : adapters) fresh.experts.adapters().load(adapter);

    ExpertsRig rig = make_rig();
    AdapterPool& pool = rig.experts.adapters();
    for (int id = 0; id < 2; ++id) pool.unload(pool.load({}));
    ASSERT_EQ(pool.load(adapters[1]), 2);  // in the slot that id 0 had
    pool.replace(0, adapters[0]);
    EXPECT_TRUE(throws("adapter id", [&] { pool.replace(3, adapters[0]); })) << "that id was never given out";
    for (const auto& [ids, fresh_ids] : {std::pair(Shape{0, 2}, Shape{0, 1}), {{2, 0}, {1, 0}}}) {
      Batch call = using_adapters(ids);
      Batch expected = using_adapters(fresh_ids);
      EXPECT_TRUE(same_bits(rig.run(call), fresh.run(expected))) << tokens;
      call.adapters.ranks = tensors.ids({3}, {3, 0, 20});
      expected.adapters.ranks = tensors.ids({2}, {3, 20});
      EXPECT_TRUE(same_bits(rig.run(call), fresh.run(expected))) << tokens << " tokens, with ranks";
      call.adapters.enabled = tensors.ids({3}, {1, 1, 0});
      expected.adapters.enabled = tensors.ids({2}, {1, 0});
      EXPECT_TRUE(same_bits(rig.run(call), fresh.run(expected))) << tokens << " tokens, with one disabled";
    }
  }
}

TEST_P(Isolation, AnIdThatHasOutgrownATableIsRefused) {
  options.max_adapters = 2;
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  for (int id = 0; id < 2; ++id) pool.unload(pool.load({}));
  ASSERT_EQ(pool.load(make_adapter()), 2);
  for (const auto table : {&AdapterChoice::enabled, &AdapterChoice::ranks}) {
    Batch call = using_adapters({2});
    call.adapters.*table = tensors.ids({2}, {0, 0});
    if (is_gpu(backend())) {
      EXPECT_TRUE(is_refused(rig, call));
    } else {
      EXPECT_TRUE(throws("no entry for token 0's id, 2", [&] { rig.run(call); }));
    }
  }
}

TEST_P(Isolation, AnAttachedAdapterThatDivergesSpoilsOnlyItsOwnTokens) {
  const bool on_gpu = is_gpu(backend());
  for (const char* coding : {"plain", "int4", "fp8"}) {
    for (const std::int64_t tokens : on_gpu ? Shape{8, 300} : Shape{8}) {
      set_scene({.experts = 4, .hidden = on_gpu ? 384 : 64, .width = on_gpu ? 256 : 64, .shared_width = 128}, tokens);
      if (coding != std::string("plain")) {
        const auto wanted = coding == std::string("int4") ? WeightFormat::kInt4 : WeightFormat::kFp8;
        encode_randomly(tensors, weights, {{.format = wanted, .group_size = 128, .scale_dtype = DType::kF32}});
      }
      options.fp8_activations = backend() == "cuda" && coding == std::string("fp8");
      const Problem problem{.device = device(),
                            .config = config,
                            .routed = weights.routed,
                            .shared = weights.shared,
                            .fp8_activations = options.fp8_activations};
      std::vector<std::string> tiles = cuda_tile_names(backend(), problem);
      tiles.emplace_back();
      for (const std::string& tile : tiles) {
        SCOPED_TRACE(testing::Message() << coding << ", " << tokens << " tokens, tile " << tile);
        const ScopedVariable forced("MOIETY_CUDA_TILE", tile);
        expect_divergence_stays_with_its_owner();
      }
    }
  }
}

TEST_P(Isolation, SoDoesOneInF16OrAsHooks) {
  set_scene({.dtype = DType::kF16, .shared_width = 64});
  expect_divergence_stays_with_its_owner();
  options.adapters_as_hooks = true;
  expect_divergence_stays_with_its_owner();
}

TEST_P(Isolation, AFollowedAdapterIsCopiedAgainForThePairsThatACallReads) {
  set_scene({.experts = 40, .hidden = 72, .width = 40}, 6);
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  // As PEFT keeps them: in f32, with the experts interleaved in B, or with the two factors transposed.
  const auto interleaved = [&](std::int64_t rows, std::int64_t columns) {
    return tensors.dirty(DType::kF32, {rows, columns, 40}, device()).transpose(0, 2).transpose(1, 2);
  };
  const auto transposed = [&](std::int64_t rows, std::int64_t columns) {
    return tensors.dirty(DType::kF32, {40, columns, rows}, device()).transpose(1, 2);
  };
  Adapter source;
  source[Target::kUp] = {tensors.dirty(DType::kF16, {1, 5, 72}, device()), interleaved(40, 5)};
  source[Target::kDown] = {interleaved(12, 40), transposed(72, 12)};
  const auto write = [&] {
    for (const Target target : {Target::kUp, Target::kDown}) {
      for (const TensorView& factor : {source[target].a, source[target].b}) {
        copy(factor, tensors.random(factor.dtype, shape_of(factor), 0.2F));
      }
    }
    pool.replace(1, source);
  };
  ASSERT_EQ(detail::follow_adapter(pool, source, {}, {}), 0);
  const std::array ids{0, 1, 7};  // of which only the first is followed

  write();
  detail::refresh_adapters(pool, ids, {}, {}, {});
  EXPECT_TRUE(same_bits(rig.run(using_adapters({0})), rig.run(using_adapters({1}))));
  write();
  const Batch mixed = using_adapters({0, -1});
  detail::refresh_adapters(pool, ids, tensors.to(device(), batch.routing.ids), tensors.to(device(), mixed.adapters.ids),
                           {});
  EXPECT_TRUE(same_bits(rig.run(mixed), rig.run(using_adapters({1, -1}))));
  EXPECT_FALSE(same_bits(rig.run(using_adapters({0})), rig.run(using_adapters({1}))))
      << "it copied more than it had to";
}

TEST_P(Isolation, ACommitReachesEveryLayerOrNone) {
  options.max_adapters = 2;
  ExpertsRig first = make_rig();
  ExpertsRig second = make_rig();
  const std::array pools{&first.experts.adapters(), &second.experts.adapters()};
  const auto commit = [&](const Adapter& adapter, std::optional<int> id) {
    const auto one = detail::stage_adapter(*pools[0], adapter, {});
    const auto other = detail::stage_adapter(*pools[1], adapter, {});
    return detail::commit_adapters(
        std::array{detail::Commit{pools[0], one.get()}, detail::Commit{pools[1], other.get()}}, id);
  };
  pools[1]->load({});
  EXPECT_EQ(commit(make_adapter(), {}), 1) << "id 0 has been used in the second";
  const TensorView before = first.run(using_adapters({1}));
  EXPECT_TRUE(throws("slots are full", [&] { commit(make_adapter(), {}); }));
  EXPECT_EQ(pools[0]->ids(), std::vector{1});
  commit(make_adapter(16), 1);
  EXPECT_FALSE(same_bits(first.run(using_adapters({1})), before));
  EXPECT_TRUE(same_bits(first.run(using_adapters({1})), second.run(using_adapters({1}))));
}

TEST_P(Isolation, WhatWasReadForOneLayerOrPartFitsNoOther) {
  const std::filesystem::path folder = kCases / "qwen3_moe";
  const auto load = [&](int index, std::vector<int> experts = {}, Shard shard = {}) {
    LoadOptions part;
    part.backend = backend();
    part.local_experts = std::move(experts);
    part.shard = shard;
    return Layer::load(folder / "model", index, part);
  };
  const auto read = [&](const Layer& layer) { return layer.read_adapter(folder / "adapters/per_expert_r5"); };
  const auto expect_refused = [&](const Layer& from, Layer to, const std::string& message) {
    EXPECT_TRUE(throws(message, [&] { to.adapters().load(read(from)); }));
    EXPECT_EQ(to.adapters().load(read(to)), 0);
  };
  expect_refused(load(0), load(1), "for all of layer 0, and this takes one for all of layer 1");
  expect_refused(load(1, {0, 1, 2, 3}), load(1, {4, 5, 6, 7}), "for experts 0 1 2 3 of layer 1");
  expect_refused(load(1), load(1, {1, 0, 2, 3, 4, 5, 6, 7}), "one for experts 1 0 2");
  expect_refused(load(1, {}, {0, 3}), load(1, {}, {1, 3}), "slice 0 of 3 of the experts' width");

  Layer half = load(1, {4, 5, 6, 7});
  EXPECT_EQ(load(1, {0, 1, 2, 3, 4, 5, 6, 7}).adapters().load(read(load(1))), 0);
  const HostAdapter whole = read(load(1));
  EXPECT_EQ(half.adapters().load(half.part_of(whole)), 0);
  EXPECT_TRUE(throws("for experts 4 5", [&] { load(1, {0, 1, 2, 3}).adapters().load(half.part_of(whole)); }));
  EXPECT_TRUE(throws("for all of layer 0", [&] { half.part_of(read(load(0))); }));
}

TEST_P(Isolation, AnUpdateOfTheWeightsIsWholeOrChangesNothing) {
  set_scene({.hidden = 36, .width = 36, .dtype = DType::kF16});
  LayerRig rig = make_layer();
  const ExpertWeights own = rig.layer.weights().routed;
  const TensorView before = rig.run({batch.input});
  const TensorView fine = tensors.random(DType::kF32, shape_of(own.up.weight));
  const auto update = [&](const std::vector<WeightUpdate>& updates) { rig.layer.update_weights(updates); };
  const TensorView huge = tensors.filled(DType::kF32, shape_of(fine), 1e5);
  EXPECT_TRUE(throws("too large for f16", [&] { update({{own.up.weight, fine}, {own.down.weight, huge}}); }));
  copy(huge.slice(0, 0, 1), tensors.filled(DType::kF32, shape_of(huge.slice(0, 0, 1)), -INFINITY));
  EXPECT_TRUE(throws("too large for f16", [&] { update({{own.down.weight, huge}}); })) << "beside an infinity";
  EXPECT_TRUE(throws("expected floats of shape", [&] { update({{own.up.weight, fine}, {own.down.weight, before}}); }));
  EXPECT_TRUE(same_bits(rig.run({batch.input}), before));

  LayerWeights swapped = weights;
  swapped.routed.gate.weight = tensors.clone(weights.routed.up.weight, DType::kF16);
  swapped.routed.up.weight = tensors.clone(weights.routed.gate.weight, DType::kF16);
  update({{own.gate.weight, own.up.weight}, {own.up.weight, own.gate.weight}});
  EXPECT_TRUE(same_bits(rig.run({batch.input}), LayerRig(backend(), {{}, config}, swapped).run({batch.input})));
}

MOIETY_ON_EVERY_BACKEND(Isolation);

}  // namespace
}  // namespace moiety::test
