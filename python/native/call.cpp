#include "call.hpp"

#include <numeric>
#include <utility>

#include "moiety/detail/ids.hpp"
#include "moiety/detail/pool.hpp"

namespace moiety::python {
namespace {

constexpr std::size_t kMostBytesKept = std::size_t{256} << 20;

thread_local PythonCall* innermost_call = nullptr;
thread_local std::vector<Tensor> spare_buffers;

bool on_host(Device device) { return device.kind == DeviceKind::kCpu; }

}  // namespace

PythonCall::PythonCall(const Callee& callee, nb::dict arrays, Stream stream)
    : callee_(callee),
      arrays_(std::move(arrays)),
      stream_(stream),
      input_object_(arrays_["input"]),
      input_(input_object_, "input"),
      buffers_(std::exchange(spare_buffers, {})),
      outer_(std::exchange(innermost_call, this)) {}

PythonCall::~PythonCall() {
  innermost_call = outer_;
  std::size_t bytes = 0;
  for (const Tensor& buffer : buffers_) bytes += buffer.bytes();
  if (bytes <= kMostBytesKept) spare_buffers = std::move(buffers_);
}

void PythonCall::suspend() const { innermost_call = outer_; }
void PythonCall::resume() { outer_ = std::exchange(innermost_call, this); }

PythonCall* PythonCall::current() { return innermost_call; }

TensorView PythonCall::take(nb::handle object, std::string_view name, Role role) {
  if (role.ids == Role::kAdapterIds && nb::isinstance<nb::int_>(object)) return one_adapter(object);
  const Array array = object.is(input_object_) && !role.written ? input_ : Array(object, name, role.written);
  const bool has_terms = callee_.no_combine && (name == "output" || name == "output_gradient");
  const int trailing = role.trailing + (has_terms ? 1 : 0);
  const bool keeps_axes = role.trailing < 0 || (name == "input_scales" && has_slabs());
  const TensorView view = keeps_axes ? array.view() : array.by_token(input_.sizes().first(input_.ndim - 1), trailing);

  // Arrays in host memory are copied to the layer's GPU: ids always, and the others only if the input is on the host
  // too. Beside an input on the GPU, floats on the host are more likely a mistake, which the layer then names.
  const bool may_cross = on_host(input_.device) || (!is_float(view.dtype) && !role.written);
  if (on_host(callee_.device) || !on_host(view.device) || !may_cross) return view;
  check_ids(view, role.ids);
  return stage(view, role);
}

TensorView PythonCall::one_adapter(nb::handle id) const {
  std::int64_t value = 0;
  if (!nb::try_cast(id, value)) refuse("adapter_ids", std::string(nb::repr(id).c_str()) + " is out of range");
  return detail::repeated_id(*callee_.pool, value, tokens());
}

std::int64_t PythonCall::tokens() const {
  const std::span leading = input_.sizes().first(input_.ndim - 1);
  return std::accumulate(leading.begin(), leading.end(), std::int64_t{1}, std::multiplies<>());
}

void PythonCall::check_ids(const TensorView& ids, Role::Ids kind) const {
  switch (kind) {
    case Role::kNoIds:
      return;
    case Role::kAdapterIds:
    case Role::kRequestAdapterIds:
      if (has_slabs()) return;  // their masked rows may hold any adapter id
      return detail::check_host_adapter_ids(*callee_.pool, ids, kind == Role::kRequestAdapterIds);
    case Role::kSegments:
      return detail::check_host_segments(ids, tokens());
    case Role::kRoutingIds: {
      const bool mapped = arrays_.contains("expert_map");
      const std::int64_t experts = mapped ? Array(arrays_["expert_map"], "expert_map").shape[0] : callee_.experts;
      return detail::check_host_expert_ids("routing", ids, experts);
    }
    case Role::kReplayIds:
      return detail::check_host_expert_ids("replay", ids, callee_.experts);
    case Role::kExpertMap:
      return detail::check_host_expert_map(ids, callee_.experts);
    case Role::kSlabCounts:
      return detail::check_host_slab_counts(ids, tokens() / callee_.experts);
  }
}

TensorView PythonCall::stage(const TensorView& host, Role role) {
  const TensorView device = TensorView::contiguous(allocate(host.elements() * size_of(host.dtype)), host.dtype,
                                                   callee_.device, std::span(host.shape.begin(), host.ndim));
  if (role.written) downloads_.push_back({host, device});
  if (!role.written || role.updated || has_slabs()) {
    const Unlocked unlocked;
    copy(device, host, stream_);
  }
  return device;
}

void* PythonCall::allocate(std::size_t bytes) {
  if (!on_host(input_.device)) return lent_.emplace_back(allocate_like(input_object_, callee_.device, bytes)).get();
  if (buffers_used_ == buffers_.size()) buffers_.emplace_back();
  Tensor& buffer = buffers_[buffers_used_++];
  if (!buffer.view().defined() || buffer.view().device != callee_.device || buffer.bytes() < bytes) {
    buffer = {};
    buffer = Tensor(DType::kU8, callee_.device, {static_cast<std::int64_t>(bytes)});
  }
  return buffer.view().data;
}

Workspace PythonCall::workspace(std::size_t bytes) {
  static const nb::handle key = nb::str("workspace").release();
  if (!arrays_.contains(key)) return {allocate(bytes), bytes};
  return given_memory("workspace");
}

Workspace PythonCall::given_memory(const char* name) const {
  if (!arrays_.contains(name)) refuse(name, "this call needs it");
  const TensorView given = Array(arrays_[name], name, true).view();
  if (given.device != callee_.device || !given.is_contiguous()) {
    refuse(name, "it must be contiguous and on " + callee_.device.name());
  }
  return {given.data, static_cast<std::size_t>(given.elements() * size_of(given.dtype))};
}

void PythonCall::finish() const {
  for (const Download& download : downloads_) copy(download.host, download.device, stream_);
  // This thread's next call reuses these buffers, perhaps on another stream, so the GPU must have finished with them.
  if (buffers_used_ > 0) synchronize(callee_.device, stream_);
}

nb::list PythonCall::owner() {
  if (!owner_) {
    using Memory = std::pair<std::vector<std::shared_ptr<void>>, std::vector<Tensor>>;
    auto* memory = new Memory(lent_, buffers_);
    nb::list kept;
    kept.append(nb::capsule(memory, [](void* pointer) noexcept { delete static_cast<Memory*>(pointer); }));
    kept.append(arrays_);
    owner_ = kept;
  }
  return nb::borrow<nb::list>(owner_);
}

}  // namespace moiety::python
