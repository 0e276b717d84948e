#include <algorithm>

#include "c_api/convert.hpp"
#include "core/runtime.hpp"

using namespace moiety;
using namespace moiety::c_api;

moiety_status moiety_tensor_init(moiety_tensor* tensor, const void* data, int32_t dtype, moiety_device device,
                                 int32_t ndim, const int64_t* shape) {
  return guarded([&] {
    const std::span sizes(required(shape, "shape"), std::max(ndim, 0));
    *required(tensor, "tensor") =
        to_c(TensorView::contiguous(data, to_enum<DType>(dtype, "dtype"), from_c(device), sizes));
  });
}

moiety_status moiety_copy(const moiety_tensor* to, const moiety_tensor* from, moiety_stream stream) {
  const auto view_of = [](const moiety_tensor* tensor, const char* name) {
    const TensorView view = from_c(*required(tensor, name), name);
    if (std::ranges::min(view.shape) < 0 || (view.data == nullptr && view.elements() > 0)) {
      fail(ErrorCode::kInvalidArgument, "{}: no tensor of shape {} is at {}", name, shape_text(view), view.data);
    }
    return view;
  };
  return guarded([&] { copy(view_of(to, "to"), view_of(from, "from"), {stream}); });
}

moiety_status moiety_allocate(moiety_device device, size_t bytes, void** memory) {
  return guarded([&] {
    *required(memory, "memory") = nullptr;
    *memory = runtime_of(from_c(device)).allocate(std::max<std::size_t>(bytes, 1));
  });
}

void moiety_free(moiety_device device, void* memory) {
  if (memory != nullptr) guarded([&] { runtime_of(from_c(device)).release(memory); });
}

moiety_status moiety_synchronize(moiety_device device, moiety_stream stream) {
  return guarded([&] { synchronize(from_c(device), {stream}); });
}
