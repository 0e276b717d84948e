#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/numeric.hpp"
#include "core/runtime.hpp"
#include "support/backends.hpp"

namespace moiety::test {
namespace {

constexpr DType kFloats[] = {DType::kF32, DType::kF16, DType::kBF16};

float at(const TensorView& view, std::int64_t flat) {
  std::int64_t offset = 0;
  for (int axis = view.ndim - 1; axis >= 0; flat /= view.shape[axis--]) {
    offset += flat % view.shape[axis] * view.strides[axis];
  }
  return load_float(view.data, view.dtype, offset);
}

float rounded(DType dtype, float value) {
  float memory = 0;
  store_float(&memory, dtype, 0, value);
  return load_float(&memory, dtype, 0);
}

// Its axes lie in memory in a random order, some with gaps and some backwards.
TensorView scrambled(Tensors& tensors, DType dtype, const Shape& shape) {
  const int axes = static_cast<int>(shape.size());
  const int first = static_cast<int>(tensors.pick(0, axes - 1));
  const int second = static_cast<int>(tensors.pick(0, axes - 1));
  const int spaced = static_cast<int>(tensors.pick(0, axes));
  Shape stored = shape;
  if (spaced < axes) stored[spaced] *= 2;
  std::swap(stored[first], stored[second]);
  TensorView view = tensors.random(dtype, stored).transpose(first, second);
  if (spaced < axes) view = view.slice(spaced, 1, shape[spaced], 2);
  if (tensors.pick(0, 3) == 0) {
    view.data = view.slice(first, shape[first] - 1, 1).data;
    view.strides[first] *= -1;
  }
  return view;
}

TEST(HostCopy, FollowsAnyStridesAndConvertsAnyFloats) {
  Tensors tensors;
  const Shape shapes[] = {{1}, {37}, {70, 131}, {3, 1, 9}, {2, 67, 5}, {2, 3, 4, 5}};
  for (int round = 0; round < 240; ++round) {
    const Shape& shape = shapes[round % std::size(shapes)];
    const TensorView from = scrambled(tensors, kFloats[tensors.pick(0, 2)], shape);
    const TensorView to = scrambled(tensors, kFloats[tensors.pick(0, 2)], shape);
    copy(to, from);
    std::int64_t wrong = 0;
    for (std::int64_t i = 0; i < to.elements(); ++i) wrong += at(to, i) != rounded(to.dtype, at(from, i));
    ASSERT_EQ(wrong, 0) << "round " << round;
  }
}

TEST(HostCopy, WritesNothingBetweenTheElements) {
  Tensors tensors;
  const TensorView whole = tensors.filled(DType::kBF16, {2, 4}, 9);
  copy(whole.slice(1, 1, 2, 2), tensors.floats({2, 2}, {1, 2, 3, 4}).transpose(0, 1));
  EXPECT_EQ(values_of(whole), (std::vector<float>{9, 1, 9, 3, 9, 2, 9, 4}));
}

TEST(HostCopy, RepeatsASourceWithAStrideOfZero) {
  Tensors tensors;
  const TensorView pair = tensors.floats({2}, {1, 2});
  EXPECT_EQ(values_of(pair.repeat(0, 2)), (std::vector<float>{1, 2, 1, 2}));
  EXPECT_EQ(values_of(pair.repeat(1, 2)), (std::vector<float>{1, 1, 2, 2}));
}

TEST(HostCopy, ReadsAnUnalignedSource) {
  const float values[] = {1.5F, -2, 3};
  alignas(4) std::byte bytes[sizeof(values) + 1];
  std::memcpy(bytes + 1, values, sizeof(values));
  Tensors tensors;
  const TensorView half = tensors.clone(TensorView::contiguous(bytes + 1, DType::kF32, {}, {3}), DType::kF16);
  EXPECT_EQ(values_of(half), (std::vector<float>{1.5F, -2, 3}));
}

TEST(HostCopy, KeepsTheSignOfIntegers) {
  Tensors tensors;
  EXPECT_EQ(ids_of(tensors.ids({3}, {-1, 0, 70000}, DType::kI32)), (std::vector<std::int64_t>{-1, 0, 70000}));
  EXPECT_EQ(ids_of(tensors.ids({2}, {1, 255}, DType::kU8)), (std::vector<std::int64_t>{1, 255}));
}

TEST(HostCopy, RefusesOtherShapesAndKinds) {
  Tensors tensors;
  const TensorView floats = tensors.random(DType::kF32, {2, 3});
  EXPECT_TRUE(throws("shape [3, 2] to shape [2, 3]", [&] { copy(floats, floats.transpose(0, 1)); }));
  EXPECT_TRUE(throws("i32 to f32", [&] { copy(floats, tensors.random_ids({2, 3}, 0, 1)); }));
}

TEST(HostRuntime, FindsANonFiniteValueWhereverItLies) {
  Tensors tensors;
  for (int round = 0; round < 60; ++round) {
    const TensorView views[] = {tensors.random(DType::kF32, {5}), scrambled(tensors, kFloats[round % 3], {3, 70})};
    EXPECT_EQ(host_runtime().find_non_finite(views, DType::kF16, {}), std::nullopt);
    fill(views[1].select(0, tensors.pick(0, 2)).select(0, tensors.pick(0, 69)), round % 2 == 0 ? NAN : -INFINITY);
    EXPECT_EQ(host_runtime().find_non_finite(views, DType::kF32, {}), 1U);
  }
}

TEST(HostRuntime, CountsAValueThatWouldOverflowAsNonFinite) {
  Tensors tensors;
  const TensorView large[] = {tensors.floats({1}, {70000})};
  EXPECT_EQ(host_runtime().find_non_finite(large, DType::kBF16, {}), std::nullopt);
  EXPECT_EQ(host_runtime().find_non_finite(large, DType::kF16, {}), 0U);
}

TEST(HostRuntime, AlignsSmallAndLargeAllocations) {
  for (const std::int64_t bytes : {0, 1, 5 << 20}) {
    const Tensor tensor(DType::kU8, {}, {bytes});
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.view().data) % 256, 0U);
  }
}

}  // namespace
}  // namespace moiety::test
