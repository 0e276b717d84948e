#include "views.hpp"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "moiety/error.hpp"

namespace moiety::python {
namespace {

using DLTensor = nb::dlpack::dltensor;
using Code = nb::dlpack::dtype_code;

// The layouts that DLPack 1.3 fixes for its exchange table, which nanobind does not declare. Reading a tensor through
// it takes a tenth of the time of `__dlpack__`.
struct ManagedTensor {
  std::uint32_t major;
  std::uint32_t minor;
  void* context;
  void (*release)(ManagedTensor*);
  std::uint64_t flags;
  DLTensor tensor;
};

struct ExchangeTable {
  std::uint32_t major;
  std::uint32_t minor;
  const void* previous;
  int (*allocate)(DLTensor* prototype, ManagedTensor** out, void* context,
                  void (*set_error)(void* context, const char* kind, const char* message));
  const void* take_from_python;
  const void* give_to_python;
  int (*borrow)(void* object, DLTensor* out);
};

const ExchangeTable* exchange_table(nb::handle object) {
  static std::vector<std::pair<nb::handle, const ExchangeTable*>> known;  // guarded by the GIL
  const nb::handle type = object.type();
  for (const auto& [candidate, table] : known) {
    if (candidate.is(type)) return table;
  }
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  constexpr const char* kName = "dlpack_exchange_api";
  const ExchangeTable* table = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), kName) != 0) {
    table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (table->major != 1 || table->borrow == nullptr) table = nullptr;
  }
  known.emplace_back(type.inc_ref(), table);
  return table;
}

// DLPack's, which not every nanobind declares.
constexpr auto kE4M3 = static_cast<Code>(10);
constexpr auto kE8M0 = static_cast<Code>(14);

nb::dlpack::dtype to_dlpack(DType dtype) {
  const Code code = dtype == DType::kF8E4M3   ? kE4M3
                    : dtype == DType::kF8E8M0 ? kE8M0
                    : dtype == DType::kBF16   ? Code::Bfloat
                    : is_float(dtype)         ? Code::Float
                    : dtype == DType::kU8     ? Code::UInt
                                              : Code::Int;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

int to_dlpack(Device device) {
  return device.kind == DeviceKind::kCuda ? nb::device::cuda::value : nb::device::cpu::value;
}

void set_dtype(Array& array, nb::handle object, nb::dlpack::dtype type) {
  for (const DType dtype :
       {DType::kF32, DType::kF16, DType::kBF16, DType::kI32, DType::kI64, DType::kU8, DType::kF8E4M3, DType::kF8E8M0}) {
    array.dtype = dtype;
    if (to_dlpack(dtype) == type) return;
  }
  refuse(array.name,
         std::string("moiety takes float32, float16, bfloat16, int32 and int64, and for quantised values uint8, "
                     "float8_e4m3fn and float8_e8m0fnu, not ") +
             nb::str(nb::getattr(object, "dtype", nb::none())).c_str());
}

void set_ndim(Array& array, std::int64_t ndim) {
  if (ndim < 1 || ndim > Array::kMaxDims) refuse(array.name, "expected 1 to 8 axes, got " + std::to_string(ndim));
  array.ndim = static_cast<int>(ndim);
}

void read_dlpack(Array& array, nb::handle object, const DLTensor& tensor) {
  const int type = tensor.device.device_type;
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) {
    array.device = {DeviceKind::kCuda, tensor.device.device_id};
  } else if (type != nb::device::cpu::value && type != nb::device::cuda_host::value) {
    refuse(array.name, "it is neither on the CPU nor on a CUDA device");
  }
  set_dtype(array, object, tensor.dtype);
  set_ndim(array, tensor.ndim);
  array.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  std::int64_t dense = 1;
  for (int axis = array.ndim - 1; axis >= 0; --axis) {
    array.shape[axis] = tensor.shape[axis];
    array.strides[axis] = tensor.strides != nullptr ? tensor.strides[axis] : dense;
    dense *= tensor.shape[axis];
  }
  if (tensor.data == nullptr && dense != 0) refuse(array.name, "it has no memory of its own");
}

Code code_of(nb::handle object, const char* format) {
  if (format == nullptr) {
    const std::string name = nb::str(nb::getattr(object, "dtype")).c_str();
    if (name == "bfloat16") return Code::Bfloat;
    return name == "float8_e4m3fn" ? kE4M3 : name == "float8_e8m0fnu" ? kE8M0 : Code::Complex;
  }
  std::string_view letter = format;
  if (letter.starts_with('=') || letter.starts_with('<')) letter.remove_prefix(1);
  if (letter == "f" || letter == "e") return Code::Float;
  if (letter == "i" || letter == "l" || letter == "q") return Code::Int;
  return letter == "B" ? Code::UInt : Code::Complex;
}

void read_buffer(Array& array, nb::handle object, bool written) {
  Py_buffer buffer;
  if (PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_RECORDS_RO) != 0) {
    PyErr_Clear();  // NumPy has no format letter for bfloat16
    if (PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_STRIDED_RO) != 0) throw nb::python_error();
  }
  const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
  if (written && buffer.readonly != 0) refuse(array.name, "it is read-only");
  const auto code = static_cast<std::uint8_t>(code_of(object, buffer.format));
  set_dtype(array, object, {code, static_cast<std::uint8_t>(8 * buffer.itemsize), 1});
  set_ndim(array, buffer.ndim);
  array.data = buffer.buf;
  auto misaligned = reinterpret_cast<std::intptr_t>(buffer.buf);
  for (int axis = 0; axis < array.ndim; ++axis) {
    array.shape[axis] = buffer.shape[axis];
    array.strides[axis] = buffer.strides[axis] / buffer.itemsize;
    misaligned |= buffer.strides[axis];
  }
  if (misaligned % buffer.itemsize != 0) refuse(array.name, "its elements are not aligned; pass a copy");
}

// torch can negate a tensor lazily, by a flag that DLPack does not carry.
bool is_negated(nb::handle tensor) {
  static const nb::handle method = PyUnicode_InternFromString("is_neg");
  const nb::object is_neg = nb::getattr(tensor, method, nb::none());
  return !is_neg.is_none() && is_neg().is(Py_True);
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string result;
  for (const std::int64_t size : shape) result += (result.empty() ? "" : ", ") + std::to_string(size);
  return "[" + result + "]";
}

template <class Framework>
nb::object export_view(const View& view, nb::dlpack::dtype dtype) {
  const TensorView& tensor = view.tensor;
  if (is_float8(tensor.dtype)) dtype = to_dlpack(DType::kU8);  // the package views the bytes as their type
  std::array<std::size_t, TensorView::kMaxDims> shape{};
  std::copy(tensor.shape.begin(), tensor.shape.end(), shape.begin());
  nb::ndarray<Framework> array(tensor.data, tensor.ndim, shape.data(), view.owner, tensor.strides.data(), dtype,
                               to_dlpack(tensor.device), tensor.device.index);
  return nb::cast(array, nb::rv_policy::reference);
}

}  // namespace

void refuse(std::string_view name, const std::string& reason) {
  throw Error(ErrorCode::kInvalidArgument, std::string(name) + ": " + reason);
}

Array::Array(nb::handle object, std::string_view name, bool written) : name(name) {
  if (PyObject_CheckBuffer(object.ptr()) != 0) {
    read_buffer(*this, object, written);
    return;
  }
  if (is_negated(object))
    refuse(name, "torch has negated it lazily, which its memory does not show; pass its resolve_neg()");
  const ExchangeTable* table = exchange_table(object);
  if (table == nullptr) {
    refuse(name, std::string("expected a NumPy array or a tensor of torch 2.11 or later, got ") +
                     nb::inst_name(object).c_str());
  }
  DLTensor tensor;
  if (table->borrow(object.ptr(), &tensor) != 0) throw nb::python_error();
  read_dlpack(*this, object, tensor);
}

TensorView Array::view() const {
  if (ndim > TensorView::kMaxDims) refuse(name, "shape " + shape_text(sizes()) + " has too many axes");
  TensorView result{.data = data, .dtype = dtype, .device = device, .ndim = ndim};
  std::copy_n(shape.begin(), ndim, result.shape.begin());
  std::copy_n(strides.begin(), ndim, result.strides.begin());
  return result;
}

TensorView Array::by_token(std::span<const std::int64_t> leading, int trailing) const {
  const auto merged = static_cast<int>(leading.size());
  if (merged == 1 || ndim == trailing + 1) return view();
  if (ndim != merged + trailing || !std::equal(leading.begin(), leading.end(), shape.begin())) {
    refuse(name, "shape " + shape_text(sizes()) + " does not fit an input whose tokens are " + shape_text(leading));
  }
  TensorView result{.data = data, .dtype = dtype, .device = device, .ndim = trailing + 1, .shape = {1}};
  const bool empty = std::find(leading.begin(), leading.end(), 0) != leading.end();
  for (int axis = merged - 1; axis >= 0; --axis) {
    if (result.shape[0] == 1) {
      result.strides[0] = strides[axis];
    } else if (!empty && shape[axis] != 1 && strides[axis] != result.strides[0] * result.shape[0]) {
      refuse(name, "its tokens are not evenly spaced in memory; pass a contiguous array");
    }
    result.shape[0] *= shape[axis];
  }
  std::copy_n(shape.begin() + merged, trailing, result.shape.begin() + 1);
  std::copy_n(strides.begin() + merged, trailing, result.strides.begin() + 1);
  return result;
}

std::shared_ptr<void> allocate_like(nb::handle array, Device device, std::size_t bytes) {
  const ExchangeTable* table = exchange_table(array);
  auto size = static_cast<std::int64_t>(std::max<std::size_t>(bytes, 1));
  DLTensor prototype;
  prototype.device = {to_dlpack(device), device.index};
  prototype.ndim = 1;
  prototype.dtype = to_dlpack(DType::kU8);
  prototype.shape = &size;
  ManagedTensor* managed = nullptr;
  std::string reason;
  const auto set_error = [](void* context, const char* /*kind*/, const char* message) {
    *static_cast<std::string*>(context) = message;
  };
  if (table->allocate(&prototype, &managed, &reason, set_error) != 0) throw Error(ErrorCode::kOutOfMemory, reason);
  return {static_cast<std::byte*>(managed->tensor.data) + managed->tensor.byte_offset,
          [managed](void*) { managed->release(managed); }};
}

void bind_views(nb::module_& module) {
  nb::class_<View>(module, "View")
      .def_prop_ro("dtype", [](const View& view) { return name_of(view.tensor.dtype); })
      .def_prop_ro("on_gpu", [](const View& view) { return view.tensor.device.kind == DeviceKind::kCuda; })
      .def("torch", [](const View& view) { return export_view<nb::pytorch>(view, to_dlpack(view.tensor.dtype)); })
      .def("numpy", [](const View& view) {
        const DType dtype = view.tensor.dtype;
        return export_view<nb::numpy>(view, dtype == DType::kBF16 ? nb::dtype<std::uint16_t>() : to_dlpack(dtype));
      });
}

}  // namespace moiety::python
