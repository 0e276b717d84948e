// The CUDA runtime against the host's.
#include "core/runtime.hpp"

#include <array>
#include <cstring>
#include <limits>
#include <numeric>

#include "backends/cuda/runtime/host_copy.hpp"
#include "core/numeric.hpp"
#include "core/text.hpp"
#include "cuda/gpu.hpp"

namespace moiety::test {
namespace {

// A view within a contiguous tensor, so that a stray write shows.
struct Placed {
  TensorView storage;
  TensorView view;
};

std::string describe(const TensorView& view) {
  TensorView strides = view;
  strides.shape = view.strides;
  return text("{} {} {} with strides {} at {}", view.device.name(), name_of(view.dtype), shape_text(view),
              shape_text(strides), view.data);
}

class RuntimeTest : public BackendTest {
 protected:
  static const Runtime& runtime() { return runtime_of(device()); }

  template <class T>
  T one_of(std::initializer_list<T> values) {
    return values.begin()[tensors.pick(0, std::ssize(values) - 1)];
  }

  // Axes in any order, now and then padded, stepped, reversed or repeated.
  Placed random_layout(DType dtype, const Shape& shape, bool may_repeat) {
    TensorView view = TensorView::contiguous(nullptr, dtype, {}, shape);
    std::vector<int> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    std::swap(order[0], order[tensors.pick(0, 1) * tensors.pick(0, view.ndim - 1)]);
    std::int64_t start = one_of({0, 0, 0, 8, 3});
    std::int64_t size = one_of({1, 1, 1, 1, 2});
    const std::int64_t margin = start;
    for (const int axis : order) {
      view.strides[axis] = size * one_of({1, 1, 1, 1, 1, 1, -1, may_repeat ? 0 : 1});
      if (view.strides[axis] < 0) start += size * (shape[axis] - 1);
      size *= round_up(shape[axis], one_of({1, 8}));
    }
    const Shape flat{margin + size + 8};
    const TensorView storage =
        is_float(dtype) ? tensors.random(dtype, flat, 100) : tensors.random_ids(flat, -100000, 100000, dtype);
    view.data = storage.slice(0, start, 1).data;
    return {storage, view};
  }

  Placed clone_on(Device target, const Placed& placed) {
    Placed moved{tensors.clone(placed.storage, placed.storage.dtype, target), placed.view};
    const auto offset = static_cast<std::byte*>(placed.view.data) - static_cast<std::byte*>(placed.storage.data);
    moved.view.data = static_cast<std::byte*>(moved.storage.data) + offset;
    moved.view.device = target;
    return moved;
  }

  // All in one call.
  void check_random_copies(Device to_device, Device from_device, int count) {
    std::vector<Transfer> transfers;
    std::vector<Transfer> storages;  // the result, and what the host made
    for (int i = 0; i < count; ++i) {
      Shape shape(tensors.pick(1, 4));
      for (std::int64_t& size : shape) size = shape.size() > 2 ? one_of({1, 2, 3, 8}) : one_of({1, 5, 16, 40, 67});
      shape.back() = one_of({1, 4, 8, 16, 19, 48});
      const bool floats = tensors.pick(0, 3) > 0;
      const auto dtype = [&] {
        return floats ? one_of({DType::kF32, DType::kF16, DType::kBF16})
                      : one_of({DType::kI32, DType::kI64, DType::kU8});
      };
      const Placed from = random_layout(dtype(), shape, true);
      const Placed expected = random_layout(dtype(), shape, false);
      const Placed actual = clone_on(to_device, expected);
      copy(expected.view, from.view);
      transfers.push_back({actual.view, clone_on(from_device, from).view});
      storages.push_back({actual.storage, expected.storage});
    }
    runtime().copy(transfers, {});
    for (int i = 0; i < count; ++i) {
      ASSERT_TRUE(identical(storages[i].to, storages[i].from))
          << "transfer " << i << " to " << describe(transfers[i].to) << " from " << describe(transfers[i].from);
    }
  }
};

TEST_P(RuntimeTest, CopiesAnyLayoutsWithinTheDevice) { check_random_copies(device(), device(), 300); }
TEST_P(RuntimeTest, CopiesAnyLayoutsFromTheHost) { check_random_copies(device(), {}, 200); }
TEST_P(RuntimeTest, CopiesAnyLayoutsToTheHost) { check_random_copies({}, device(), 200); }

TEST_P(RuntimeTest, CopiesAStackedBAsPeftStoresIt) {
  for (const std::int64_t rank : {4, 8, 16, 24}) {
    const TensorView stacked = tensors.random(DType::kF32, {96, rank, 40}).transpose(0, 2).transpose(1, 2);
    EXPECT_TRUE(identical(tensors.clone(tensors.to(device(), stacked), DType::kBF16, device()),
                          tensors.clone(stacked, DType::kBF16)))
        << "rank " << rank;
  }
}

TEST_P(RuntimeTest, ReadsAFileAtAnOddAddress) {
  const TensorView values = tensors.random(DType::kF32, {24, 40});
  TensorView odd = values;
  odd.data = tensors.dirty(DType::kU8, {1 + 4 * values.elements()}).slice(0, 1, 1).data;
  std::memcpy(odd.data, values.data, 4 * values.elements());
  EXPECT_TRUE(identical(tensors.clone(odd, DType::kF32, device()), values));
  EXPECT_TRUE(identical(tensors.clone(odd.transpose(0, 1), DType::kF16, device()),
                        tensors.clone(values.transpose(0, 1), DType::kF16)));
}

TEST_P(RuntimeTest, CopiesMoreThanItCanStage) {
  constexpr std::int64_t kColumns = 1000;
  const Shape shape{cuda::kBounceBufferBytes / 8 / kColumns + 50, kColumns};
  const TensorView values = tensors.dirty(DType::kI64, shape);
  std::iota(static_cast<std::int64_t*>(values.data), static_cast<std::int64_t*>(values.data) + values.elements(), 0);
  const TensorView on_device = tensors.clone(values.transpose(0, 1), DType::kI32, device());
  EXPECT_EQ(ids_of(on_device.select(1, shape[0] - 1)), ids_of(values.select(0, shape[0] - 1)));
  EXPECT_TRUE(identical(tensors.clone(on_device.transpose(0, 1), DType::kI64), values));
}

TEST_P(RuntimeTest, CapturesACopyWithinTheDeviceAndRefusesOneThatWaits) {
  const OwnStream stream;
  const TensorView values = tensors.random(DType::kF32, {16, 8});
  const TensorView from = tensors.dirty(DType::kF32, {16, 8}, device());
  const TensorView to = tensors.dirty(DType::kBF16, {16, 8}, device());
  const Graph graph(stream, [&] {
    EXPECT_TRUE(runtime().is_capturing(stream));
    EXPECT_TRUE(throws("captured", [&] { copy(to, values, stream); }));
    copy(to, from, stream);
  });
  EXPECT_FALSE(runtime().is_capturing(stream));
  copy(from, values);
  graph.replay();
  EXPECT_TRUE(identical(to, tensors.clone(values, DType::kBF16)));
}

TEST_P(RuntimeTest, PatchesInOrder) {
  constexpr std::int64_t kWords = 1000;
  const TensorView source = tensors.random_ids({kWords}, 0, 1000000);
  const TensorView expected = tensors.dirty(DType::kI32, {kWords});
  const TensorView actual = tensors.dirty(DType::kI32, {kWords}, device());
  for (const TensorView& target : {expected, actual}) {
    Tensors same_places(7);
    std::vector<Patch> patches;
    for (int i = 0; i < 60; ++i) {
      const std::int64_t words = i % 30 == 5 ? 450 : same_places.pick(1, 12);
      const auto place = [&](const TensorView& view) {
        return view.slice(0, same_places.pick(0, kWords - words), words).data;
      };
      patches.push_back({place(target), place(source), static_cast<std::size_t>(4 * words)});
    }
    runtime_of(target.device).patch(patches, {});
  }
  EXPECT_TRUE(identical(actual, expected));
}

TEST_P(RuntimeTest, FindsTheFirstTensorThatIsNotFinite) {
  std::vector<TensorView> views;
  for (int i = 0; i < 25; ++i) {
    // The padding between the rows is NaN.
    const DType dtype = std::array{DType::kF32, DType::kBF16, DType::kF16}[i % 3];
    const TensorView view = tensors.dirty(dtype, {3, 30, 48}, device()).slice(2, 0, i % 2 == 0 ? 48 : 43);
    copy(view, tensors.random(dtype, shape_of(view)));
    views.push_back(i % 4 == 3 ? view.transpose(0, 2) : view);
  }
  const auto first = [&](DType dtype) { return runtime().find_non_finite(views, dtype, {}).value_or(views.size()); };
  const auto spoil = [&](std::size_t index, float value) {
    const TensorView& view = views[index];
    fill(view.select(0, view.shape[0] - 1).select(0, view.shape[1] - 1).select(0, view.shape[2] - 1), value);
  };
  EXPECT_EQ(first(DType::kF16), views.size());
  spoil(24, 70000);
  EXPECT_EQ(first(DType::kBF16), views.size());
  EXPECT_EQ(first(DType::kF16), 24U);
  for (std::size_t index = 24; index-- > 0;) {
    spoil(index, index % 5 == 0 ? -std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN());
    ASSERT_EQ(first(DType::kBF16), index) << describe(views[index]);
  }
}

TEST_P(RuntimeTest, ExplainsWhatItCannotDoAndGoesOn) {
  EXPECT_TRUE(throws("there is no cuda:99", [] { runtime_of({DeviceKind::kCuda, 99}); }));
  const auto allocate_a_petabyte = [] { runtime().allocate(std::size_t{1} << 50); };
  EXPECT_TRUE(throws("1125899906842624 bytes", allocate_a_petabyte, ErrorCode::kOutOfMemory));
  const TensorView values = tensors.random(DType::kF32, {5});
  EXPECT_TRUE(identical(tensors.clone(values, DType::kF16, device()), tensors.clone(values, DType::kF16)));
}

MOIETY_ON_BACKENDS(RuntimeTest, "cuda");

}  // namespace
}  // namespace moiety::test
