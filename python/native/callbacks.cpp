#include "callbacks.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "call.hpp"
#include "moiety/backend.hpp"
#include "moiety/error.hpp"

namespace moiety::python {
namespace {

PythonCall& current_call() {
  PythonCall* call = PythonCall::current();
  if (call == nullptr) {
    throw Error(ErrorCode::kUnsupported,
                "hooks and back ends written in Python run only on the thread that called the layer from Python");
  }
  return *call;
}

/// How a back end written in Python reaches the hooks of the call that it is running.
struct RunningCall {
  const Call* call = nullptr;  // null once it has returned
  const Problem* problem = nullptr;

  void run_hook(bool after_down, bool shared, nb::handle input, nb::handle values) const {
    if (call == nullptr) refuse("call", "it has already returned");
    const auto& hook = after_down ? call->hooks.after_down : call->hooks.after_gate_up;
    if (!hook) return;
    const HookCall arguments{call->batch, shared, Array(input, "input").view(), Array(values, "values", true).view(),
                             call->stream};
    check(arguments, after_down);
    current_call().owner().append(nb::make_tuple(input, values));
    const Unlocked unlocked;
    hook(arguments);
  }

  // The hooks that apply adapters do not check these views, so a wrong shape from Python would corrupt memory.
  void check(const HookCall& arguments, bool after_down) const {
    const ExpertWeights& weights = arguments.shared ? problem->shared : problem->routed;
    if (!weights.defined()) refuse("shared", "this layer has no shared expert");
    const std::int64_t tokens = call->batch.input.shape[0];
    const std::int64_t k = arguments.shared ? 1 : problem->config.top_k;
    using Shape = std::vector<std::int64_t>;
    const auto expect = [&](const char* name, const TensorView& view, const Shape& shape, bool right_type) {
      if (right_type && view.device == problem->device &&
          Shape(view.shape.begin(), view.shape.begin() + view.ndim) == shape)
        return;
      refuse(name, std::string("expected shape ") + nb::repr(nb::cast(shape)).c_str() + " on " +
                       problem->device.name() + "; values are float32, and the input is of any float type");
    };
    expect("input", arguments.input, after_down ? Shape{tokens, k, weights.width()} : Shape{tokens, weights.hidden()},
           is_float(arguments.input.dtype));
    const std::int64_t outputs = after_down ? weights.hidden() : weights.width() * (weights.gated() ? 2 : 1);
    expect("values", arguments.values, {tokens, k, outputs}, arguments.values.dtype == DType::kF32);
  }
};

class PythonRunner : public Runner {
 public:
  PythonRunner(nb::object runner, const Problem& problem) : runner_(std::move(runner)), problem_(problem) {}
  ~PythonRunner() override {
    const Locked locked;
    runner_.reset();
  }

  std::size_t workspace_bytes(std::int64_t /*tokens*/) const override { return 0; }

  void run(const Call& call) const override {
    const Locked locked;
    const nb::object running = nb::cast(RunningCall{&call, &problem_});
    const std::unique_ptr<RunningCall, void (*)(RunningCall*)> expire(
        nb::inst_ptr<RunningCall>(running), [](RunningCall* ended) { ended->call = nullptr; });
    call_python(runner_.attr("run"), running, to_dict(call.batch, current_call().owner()), to_number(call.stream));
  }

  void weights_changed(Stream /*stream*/) override {
    const Locked locked;
    call_python(runner_.attr("weights_changed"));
  }

 private:
  nb::object runner_;
  Problem problem_;
};

class PythonBackend : public Backend {
 public:
  // The registry outlives the interpreter, so the reference is never given up.
  PythonBackend(std::string name, nb::object backend) : name_(std::move(name)), backend_(backend.release()) {}

  std::string name() const override { return name_; }

  std::optional<std::string> why_not(const Problem& problem) const override {
    const Locked locked;
    return nb::cast<std::optional<std::string>>(ask("why_not", problem));
  }

  std::unique_ptr<Runner> prepare(const Problem& problem) const override {
    const Locked locked;
    return std::make_unique<PythonRunner>(ask("prepare", problem), problem);
  }

 private:
  nb::object ask(const char* method, const Problem& problem) const {
    const LayerWeights weights{.routed = problem.routed, .shared = problem.shared};
    return call_python(backend_.attr(method), problem.device.name(), to_dict(problem.config), to_dict(weights),
                       problem.threads);
  }

  std::string name_;
  nb::handle backend_;
};

}  // namespace

Hook to_hook(nb::handle function) {
  if (function.is_none()) return {};
  return [function](const HookCall& call) {
    const Locked locked;
    PythonCall& from = current_call();
    const nb::list owner = from.owner();
    call_python(function, from.input(), to_dict(call.batch, owner), call.shared, View{call.input, owner},
                View{call.values, owner}, to_number(call.stream));
  };
}

void bind_backends(nb::module_& module) {
  nb::class_<RunningCall>(module, "RunningCall").def("run_hook", &RunningCall::run_hook);
  module.def("backend_names", backend_names, nb::call_guard<Unlocked>());
  module.def("register_backend", [](std::string name, nb::object backend) {
    auto registered = std::make_shared<PythonBackend>(std::move(name), std::move(backend));
    const Unlocked unlocked;
    register_backend(std::move(registered));
  });
}

}  // namespace moiety::python
