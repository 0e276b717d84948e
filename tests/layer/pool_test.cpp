#include <cmath>

#include "layer/scene.hpp"

namespace moiety::test {
namespace {

constexpr Target kRouted[] = {Target::kGate, Target::kUp, Target::kDown};

class Pool : public SceneTest {
 protected:
  // The output for every token on this adapter, in experts that never held another.
  TensorView fresh_output(const Adapter& adapter) {
    ExpertsRig rig = make_rig();
    return tensors.clone(rig.run(using_adapters({rig.experts.adapters().load(adapter)})), DType::kF32);
  }
};

TEST_P(Pool, LoadGivesIdsThatWereNeverUsed) {
  options.max_adapters = 4;
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  const Adapter adapter = make_adapter();
  pool.replace(1, adapter);
  EXPECT_EQ(pool.load(adapter), 0);
  EXPECT_EQ(pool.load(adapter), 2);
  pool.unload(1);
  EXPECT_EQ(pool.ids(), (std::vector<int>{0, 2}));
  EXPECT_EQ(pool.load(adapter), 3);
  EXPECT_EQ(pool.load(adapter), 4);
  EXPECT_TRUE(throws("all 4 adapter slots are full", [&] { pool.load(adapter); }));
}

TEST_P(Pool, AnAdapterWithNoTargetsIsTheBaseModel) {
  ExpertsRig rig = make_rig();
  EXPECT_TRUE(same_bits(rig.run(using_adapters({rig.experts.adapters().load({})})), rig.run(batch)));
  EXPECT_EQ(rig.experts.adapters().bytes(), 0U);
  EXPECT_EQ(rig.experts.take_faults(), 0U);
}

TEST_P(Pool, AReusedSlotKeepsNothingOfItsLastAdapter) {
  ExpertsRig rig = make_rig();
  // The last three fill buffers of one size, so on the device they overwrite each other.
  for (const Adapter& adapter : {make_adapter(32), make_adapter(8, {Target::kDown}), make_adapter(8, {Target::kUp}),
                                 make_adapter(8, {Target::kGate})}) {
    rig.experts.adapters().replace(0, tensors.to(device(), adapter));
    EXPECT_TRUE(same_bits(rig.run(using_adapters({0})), fresh_output(adapter)));
  }
}

TEST_P(Pool, AnAdapterTakesItsOwnBytesWhichAreKnownBeforehand) {
  options.max_adapters = 8;
  options.max_rank = 64;
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  const Adapter adapter = make_adapter(8);
  Adapter shapes = adapter;
  for (Lora& lora : shapes.targets) lora.a.data = lora.b.data = nullptr;
  const std::size_t bytes = 3 * 8 * 8 * (256 + 128) * 2;
  EXPECT_EQ(pool.bytes_for(shapes), bytes);
  EXPECT_EQ(pool.bytes(), 0U);
  pool.load(adapter);
  EXPECT_EQ(pool.bytes(), bytes);
  pool.unload(0);
  EXPECT_EQ(pool.bytes(), 0U);
}

TEST_P(Pool, SharedFactorsAreStoredOnceAndActAsCopies) {
  Adapter shared = make_adapter();
  shared[Target::kGate].a = shared[Target::kUp].a = shared[Target::kGate].a.slice(0, 0, 1);
  shared[Target::kDown].b = shared[Target::kDown].b.slice(0, 0, 1);
  Adapter repeated = shared;
  Adapter copies = shared;
  for (const Target target : kRouted) {
    const auto factor = target == Target::kDown ? &Lora::b : &Lora::a;
    repeated[target].*factor = (shared[target].*factor).select(0, 0).repeat(0, 8);
    copies[target].*factor = tensors.clone(repeated[target].*factor, DType::kBF16);
  }
  ExpertsRig rig = make_rig();
  const std::size_t bytes = (2 * 256 + 3 * 8 * 128) * 8 * 2;
  EXPECT_EQ(rig.experts.adapters().bytes_for(shared), bytes);
  EXPECT_EQ(rig.experts.adapters().bytes_for(repeated), bytes);
  EXPECT_TRUE(same_bits(fresh_output(shared), fresh_output(copies)));
  EXPECT_TRUE(same_bits(fresh_output(repeated), fresh_output(copies)));
}

TEST_P(Pool, GateAndUpMayShareAnAAndDifferInScale) {
  Adapter shared = make_adapter();
  shared[Target::kUp].a = shared[Target::kGate].a;
  shared[Target::kUp].scale = -2;
  Adapter copies = shared;
  copies[Target::kUp].a = tensors.clone(shared[Target::kUp].a, DType::kBF16);
  EXPECT_TRUE(same_bits(fresh_output(shared), fresh_output(copies)));
}

TEST_P(Pool, LoadsAnyStridesTypesAndDevices) {
  const Adapter adapter = make_adapter(5);
  Adapter untidy = adapter;
  untidy[Target::kGate].a = tensors.clone(adapter[Target::kGate].a, DType::kF32, device());
  untidy[Target::kUp].b = tensors.clone(adapter[Target::kUp].b.transpose(0, 2), DType::kF32).transpose(0, 2);
  untidy[Target::kDown].a =
      tensors.clone(adapter[Target::kDown].a.transpose(1, 2), DType::kBF16, device()).transpose(1, 2);
  EXPECT_TRUE(same_bits(fresh_output(untidy), fresh_output(adapter)));
}

TEST_P(Pool, AFailedLoadChangesNothing) {
  set_scene({.dtype = DType::kF16});
  ExpertsRig rig = make_rig();
  AdapterPool& pool = rig.experts.adapters();
  const TensorView before = rig.run(using_adapters({pool.load(make_adapter())}));
  const std::size_t bytes = pool.bytes();

  Adapter bad = tensors.to(device(), make_adapter());
  TensorView& last = bad[Target::kDown].b;
  last = tensors.clone(last, DType::kF32, device());
  for (const float value : {NAN, -INFINITY, 70000.0F}) {
    fill(last.select(0, 7).select(0, 255).select(0, 7), value);
    EXPECT_TRUE(
        throws("adapter.down.b: it holds a value that is NaN or infinite as f16", [&] { pool.replace(0, bad); }));
  }
  EXPECT_NO_THROW(check_finite(bad));
  fill(last.select(0, 0), NAN);
  EXPECT_TRUE(throws("adapter.down.b", [&] { check_finite(bad); }));
  EXPECT_TRUE(throws("adapter.down.b", [&] { pool.load(bad); }));
  last = last.slice(1, 0, 255);
  EXPECT_TRUE(throws("expected shape [8, 256, 8], got [8, 255, 8]", [&] { pool.replace(0, bad); }));

  EXPECT_EQ(pool.ids(), std::vector<int>{0});
  EXPECT_EQ(pool.bytes(), bytes);
  EXPECT_TRUE(same_bits(rig.run(using_adapters({0})), before));
}

TEST_P(Pool, RequestsChooseAsTokensDo) {
  ExpertsRig rig = make_rig();
  rig.experts.adapters().load(make_adapter());
  rig.experts.adapters().load(make_adapter(4));
  const TensorView by_token = rig.run(using_adapters({1, 1, 1, -1, -1, 0, 0, 0, 0, 0, 0, 1, 1, 1, -1, -1}));
  batch.adapters = {.seg_indptr = tensors.ids({6}, {0, 3, 5, 5, 11, 14}, DType::kI64),
                    .req_to_lora = tensors.ids({5}, {1, -1, 1, 0, 1})};
  EXPECT_TRUE(same_bits(rig.run(batch), by_token));
}

TEST_P(Pool, ADisabledSlotIsNoAdapter) {
  ExpertsRig rig = make_rig();
  for (int id = 0; id < 3; ++id) rig.experts.adapters().load(make_adapter());
  Batch partly = using_adapters({0, 1, 2});
  partly.adapters.enabled = tensors.ids({2}, {1, 0});
  EXPECT_TRUE(same_bits(rig.run(partly), rig.run(using_adapters({0, -1, 2}))));
}

TEST_P(Pool, RanksLimitWhatASlotReads) {
  const Adapter whole = make_adapter(24);
  Adapter part = whole;
  for (const Target target : kRouted)
    part[target] = {whole[target].a.slice(1, 0, 5), whole[target].b.slice(2, 0, 5), 0.5};
  for (const bool as_hooks : {false, true}) {
    options.adapters_as_hooks = as_hooks;
    ExpertsRig rig = make_rig();
    for (const Adapter& adapter : {whole, whole, whole, part}) rig.experts.adapters().load(adapter);
    Batch limited = using_adapters({0, 1, 2});
    limited.adapters.ranks = tensors.ids({3}, {5, 0, 99});
    EXPECT_TRUE(same_bits(rig.run(limited), rig.run(using_adapters({3, -1, 2}))));
  }
}

// SGLang's pool: S slots of R ranks, with gate's and up's factors in the halves of one tensor.
TEST_P(Pool, ReadsAnEnginesStackedPoolInPlace) {
  constexpr std::int64_t kRanks = 16;
  const TensorView gate_up_a = tensors.dirty(DType::kBF16, {2, 8, 2 * kRanks, 256}, device());
  const TensorView gate_up_b = tensors.dirty(DType::kBF16, {2, 8, 2 * 128, kRanks}, device());
  const TensorView down_a = tensors.dirty(DType::kBF16, {2, 8, kRanks, 128}, device());
  const TensorView down_b = tensors.dirty(DType::kBF16, {2, 8, 256, kRanks}, device());
  ExpertsRig rig = make_rig();
  std::array<Adapter, 2> slots;
  for (int slot = 0; slot < 2; ++slot) {
    for (const int half : {0, 1}) {
      slots[slot][kRouted[half]] = {gate_up_a.select(0, slot).slice(1, half * kRanks, kRanks),
                                    gate_up_b.select(0, slot).slice(1, half * 128, 128), 0.5};
    }
    slots[slot][Target::kDown] = {down_a.select(0, slot), down_b.select(0, slot), 0.5};
    rig.experts.adapters().attach(slot, slots[slot]);
  }
  EXPECT_EQ(rig.experts.adapters().bytes(), 0U);

  // The engine writes a slot and says nothing. The ranks past the adapter's still hold NaN.
  for (const std::int64_t rank : {4, 16}) {
    const Adapter adapter = make_adapter(rank);
    for (const Target target : kRouted) {
      copy(slots[1][target].a.slice(1, 0, rank), adapter[target].a);
      copy(slots[1][target].b.slice(2, 0, rank), adapter[target].b);
    }
    Batch call = using_adapters({1, 0});
    call.adapters.ranks = tensors.ids({2}, {0, rank});
    const TensorView output = rig.run(call);
    EXPECT_TRUE(same_bits(output.slice(0, 0, 8, 2), fresh_output(adapter).slice(0, 0, 8, 2))) << "rank " << rank;
    EXPECT_TRUE(same_bits(output.slice(0, 1, 8, 2), rig.run(batch).slice(0, 1, 8, 2))) << "rank " << rank;
  }
}

TEST_P(Pool, AttachRefusesWhatKernelsCannotRead) {
  ExpertsRig rig = make_rig();
  const auto attach_with_b = [&](const TensorView& b) {
    Adapter adapter;
    adapter[Target::kUp] = {tensors.dirty(DType::kBF16, {8, b.shape[2], 256}, device()), b};
    return [&rig, adapter] { rig.experts.adapters().attach(0, adapter); };
  };
  EXPECT_TRUE(throws("adapter.up.b: cannot be read in place, as it is f32 and the experts bf16; load or replace",
                     attach_with_b(tensors.dirty(DType::kF32, {8, 128, 8}, device()))));
  EXPECT_TRUE(throws("its last axis has a stride of 128",
                     attach_with_b(tensors.dirty(DType::kBF16, {8, 8, 128}, device()).transpose(1, 2))));
  if (is_gpu(backend())) {
    EXPECT_TRUE(throws("it is on cpu", attach_with_b(tensors.dirty(DType::kBF16, {8, 128, 8}))));
    EXPECT_TRUE(throws("multiples of 16", attach_with_b(tensors.dirty(DType::kBF16, {8, 128, 4}, device()))));
  }
  EXPECT_TRUE(rig.experts.adapters().ids().empty());
}

TEST_P(Pool, Holds256AdaptersOf1024ExpertsWithTop32) {
  config.top_k = kMaxTopK;
  set_scene({.experts = kMaxExperts, .hidden = 16, .width = 8}, 257);
  const Adapter first = make_adapter(2);
  std::vector<Adapter> adapters(256, first);
  for (int id = 0; id < 256; ++id) {
    // Different scales and shared factors make them all different, and keep them small.
    for (const Target target : kRouted) {
      adapters[id][target].b = first[target].b.slice(0, id, 1);
      adapters[id][target].scale = 0.5F + static_cast<float>(id) / 256;
      if (target != Target::kDown) adapters[id][target].a = first[target].a.slice(0, id, 1);
    }
  }
  adapters.back() = first;
  expect_like_reference(adapters);
}

MOIETY_ON_EVERY_BACKEND(Pool);

}  // namespace
}  // namespace moiety::test
