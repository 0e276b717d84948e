#include <cmath>

#include "core/arena.hpp"
#include "core/lookup.hpp"
#include "support/backends.hpp"
#include "support/slot_tables.hpp"

namespace moiety::test {
namespace {

using Values = std::vector<float>;

TEST(TensorView, SelectsSlicesTransposesAndSplits) {
  Tensors tensors;
  const TensorView matrix = tensors.floats({2, 4}, {0, 1, 2, 3, 4, 5, 6, 7});
  EXPECT_EQ(values_of(matrix.select(1, 2)), (Values{2, 6}));
  EXPECT_EQ(values_of(matrix.slice(1, 1, 2, 2)), (Values{1, 3, 5, 7}));
  EXPECT_EQ(values_of(matrix.transpose(0, 1)), (Values{0, 4, 1, 5, 2, 6, 3, 7}));
  EXPECT_EQ(values_of(matrix.split(1, 2).select(1, 1)), (Values{2, 3, 6, 7}));
  EXPECT_TRUE(matrix.select(0, 1).is_contiguous());
  EXPECT_FALSE(matrix.slice(1, 0, 3).is_contiguous());
}

TEST(TensorView, RefusesWhatLiesOutsideIt) {
  const TensorView matrix = TensorView::contiguous(nullptr, DType::kF32, {}, {2, 4});
  EXPECT_TRUE(throws("no axis 2", [&] { matrix.select(2, 0); }));
  EXPECT_TRUE(throws("do not fit axis 1", [&] { matrix.slice(1, 1, 3, 2); }));
  EXPECT_TRUE(throws("does not split into 3", [&] { matrix.split(1, 3); }));
  EXPECT_TRUE(throws("no tensor can have", [] { Tensor(DType::kF32, {}, {1LL << 40, 1LL << 40}); }));
}

TEST(Device, ParsesItsOwnNames) {
  EXPECT_EQ(Device::parse("cpu").name(), "cpu");
  EXPECT_EQ(Device::parse("cuda").name(), "cuda:0");
  EXPECT_EQ(Device::parse("cuda:12").name(), "cuda:12");
  for (const char* name : {"gpu", "cuda:", "cuda:-1", "cuda:1x", ""}) {
    EXPECT_TRUE(throws("expected cpu, cuda or cuda:N", [&] { Device::parse(name); })) << name;
  }
}

TEST(Arena, CountsWhatItWouldHandOut) {
  alignas(256) std::byte memory[768];
  Arena counting;
  Arena cutting(memory);
  EXPECT_EQ(counting.take<float>(65), nullptr);
  EXPECT_EQ(cutting.take<std::byte>(260), memory);
  EXPECT_EQ(counting.used(), cutting.used());
  EXPECT_EQ(cutting.take<std::byte>(1), memory + 512);
}

TEST(ExpertLookup, TellsSkippedFromInvalidIds) {
  Tensors tensors;
  const ExpertLookup plain({}, 2);
  const ExpertLookup mapped({.expert_map = tensors.ids({4}, {1, -1, 0, 2})}, 2);
  std::vector<int> found;
  for (const std::int64_t id : {-2L, -1L, 1L, 2L, 1L << 32}) found.push_back(plain.local(id));
  for (const std::int64_t id : {-1, 0, 1, 3, 4}) found.push_back(mapped.local(id));
  EXPECT_EQ(found, (std::vector<int>{kInvalid, kNone, 1, kInvalid, kInvalid, kNone, 1, kNone, kInvalid, kInvalid}));
}

TEST(SlotLookup, FindsEachTokensRequest) {
  Tensors tensors;
  const SlotTables tables({0, 1, kNone, 3});
  const SlotLookup lookup({.seg_indptr = tensors.ids({6}, {1, 3, 3, 4, 5, 6}),
                           .req_to_lora = tensors.ids({5}, {3, 2, 1, 2, 0}),
                           .enabled = tensors.ids({2}, {1, 0})},
                          7, tables.on_host());
  std::vector<int> found;
  for (int token = 0; token < 7; ++token) found.push_back(lookup.slot_of(token));
  EXPECT_EQ(found, (std::vector<int>{kNone, 3, 3, kNone, kInvalid, 0, kNone}));
}

TEST(SlotLookup, FindsAnIdOnlyWhileItHoldsItsSlot) {
  const SlotTables tables({11, 0});
  const SlotLookup lookup({}, 0, tables.on_host());
  std::vector<int> found;
  for (const std::int64_t id : {11L, 0L, 1L, 3L, 15L, -5L, 11L + (1L << 32)}) found.push_back(lookup.checked(id));
  EXPECT_EQ(found, (std::vector<int>{0, 1, kInvalid, kInvalid, kInvalid, kInvalid, kInvalid}));
}

TEST(SlotLookup, ReadsItsTablesByIdAndRefusesAnIdThatHasOutgrownThem) {
  Tensors tensors;
  const SlotTables tables({11, 0, 1, 2});
  const SlotLookup lookup({.enabled = tensors.ids({2}, {1, 0}), .ranks = tensors.ids({2}, {5, 7})}, 0,
                          tables.on_host());
  std::vector<int> found;
  for (const std::int64_t id : {11L, 0L, 1L, 2L}) found.push_back(lookup.checked(id));
  EXPECT_EQ(found, (std::vector<int>{kInvalid, 1, kNone, 3}));
  EXPECT_EQ(lookup.rank_of(1, 16), 5);
  EXPECT_EQ(lookup.rank_of(3, 16), 16);
}

TEST(SlotLookup, DoubtsOnlyTheTokensOfBadSegments) {
  Tensors tensors;
  const SlotLookup lookup(
      {.seg_indptr = tensors.ids({5}, {0, 4, 2, 6, 9}), .req_to_lora = tensors.ids({4}, {10, 11, 12, 13})}, 8);
  Shape found;
  for (int token = 0; token < 8; ++token) found.push_back(lookup.id_or_invalid(token));
  EXPECT_EQ(found, (Shape{10, 10, kInvalid, kInvalid, 12, 12, kInvalid, kInvalid}));
}

TEST(TokenError, IsThatOfTheWorstRow) {
  Tensors tensors;
  const TensorView expected = tensors.floats({3, 2}, {300, 400, 3, 4, 0, 0});
  EXPECT_DOUBLE_EQ(token_error(tensors.floats({3, 2}, {300, 401, 3, 5, 0, 0}), expected), 0.2);
  EXPECT_EQ(token_error(tensors.floats({3, 2}, {300, 400, 3, 4, 0, 1e-9F}), expected), INFINITY);
  EXPECT_EQ(token_error(tensors.floats({3, 2}, {NAN, 400, 3, 4, 0, 0}), expected), INFINITY);
}

}  // namespace
}  // namespace moiety::test
