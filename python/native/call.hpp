// One call from Python: its arrays as views, its workspace, and copies of the host arrays that a GPU must read.
#pragma once

#include <memory>
#include <vector>

#include "dicts.hpp"

namespace moiety::python {

/// What a call needs to know of its layer.
struct Callee {
  Device device;
  AdapterPool* pool = nullptr;
  std::int64_t experts = 0;
  bool no_combine = false;
};

class PythonCall {
 public:
  /// `arrays` has the names of `for_each_field`, and perhaps "workspace", "saved", "expected_pairs" and
  /// "outputs_ready".
  PythonCall(const Callee& callee, nb::dict arrays, Stream stream);
  PythonCall(const PythonCall&) = delete;
  PythonCall& operator=(const PythonCall&) = delete;
  ~PythonCall();

  template <class AnyBatch>
  AnyBatch batch() {
    AnyBatch result;
    for (const auto [key, value] : arrays_) {
      const auto wanted = nb::cast<std::string_view>(key);
      bool known = false;
      for_each_field(result, [&, array = value](std::string_view name, TensorView& view, Role role) {
        if (name != wanted) return;
        view = take(array, name, role);
        known = true;
      });
      if (known || wanted == "workspace" || wanted == "saved") continue;
      if constexpr (std::is_base_of_v<Batch, AnyBatch>) {
        if (wanted == "expected_pairs") {
          if (!nb::try_cast(value, result.expected_pairs)) refuse(wanted, "expected an integer");
          continue;
        }
      }
      if constexpr (std::is_same_v<AnyBatch, LinearBatch>) {
        if (wanted == "outputs_ready") {
          result.outputs_ready = reinterpret_cast<void*>(cast_or_refuse<std::uintptr_t>(wanted, value));
          continue;
        }
      }
      refuse_unknown(wanted);
    }
    return result;
  }
  Workspace workspace(std::size_t bytes);
  /// Where a forward keeps what its backward needs.
  Workspace saved_memory() const { return given_memory("saved"); }
  /// Brings outputs back to the host. Call it without the GIL.
  void finish() const;

  /// For a call in steps, which is `current` only during them and when it is destroyed.
  void suspend() const;
  void resume();

  /// The innermost call on this thread, if any.
  static PythonCall* current();
  nb::handle input() const { return input_object_; }
  /// Keeps the call's memory alive, for arrays that a hook holds on to.
  nb::list owner();

 private:
  struct Download {
    TensorView host;
    TensorView device;
  };

  Workspace given_memory(const char* name) const;
  TensorView take(nb::handle object, std::string_view name, Role role);
  TensorView one_adapter(nb::handle id) const;
  std::int64_t tokens() const;
  bool has_slabs() const { return arrays_.contains("slab_counts"); }
  void check_ids(const TensorView& ids, Role::Ids kind) const;
  TensorView stage(const TensorView& host, Role role);
  void* allocate(std::size_t bytes);

  const Callee& callee_;
  nb::dict arrays_;
  Stream stream_;
  nb::object input_object_;
  Array input_;
  std::vector<Download> downloads_;
  std::vector<std::shared_ptr<void>> lent_;  // by the input's library
  std::vector<Tensor> buffers_;              // ours, handed from one call to the next on a thread
  std::size_t buffers_used_ = 0;
  nb::object owner_;
  PythonCall* outer_;
};

}  // namespace moiety::python
