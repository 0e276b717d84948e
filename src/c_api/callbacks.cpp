#include "c_api/callbacks.hpp"

#include <exception>

#include "c_api/convert.hpp"
#include "c_api/growable.hpp"
#include "moiety/backend.hpp"

namespace moiety::c_api {
namespace {

// The C++ hooks of one call, for a back end in C. No exception may pass through its frames.
struct HookBridge {
  const Call& call;
  std::exception_ptr thrown;

  template <std::function<void(const HookCall&)> Hooks::*kHook>
  static moiety_status invoke(void* user, const moiety_hook_call* given) noexcept {
    auto& self = *static_cast<HookBridge*>(user);
    try {
      required(given, "call");
      (self.call.hooks.*kHook)({self.call.batch,
                                given->shared != 0,
                                from_c(given->input, "input"),
                                from_c(given->values, "values"),
                                {given->stream}});
      return MOIETY_OK;
    } catch (...) {
      self.thrown = std::current_exception();
      return status_of_exception();
    }
  }
};

template <class Action>
auto with_c_problem(const Problem& problem, Action action) {
  const moiety_config config = to_c(LayerConfig{.experts = problem.config});
  const moiety_weights weights = to_c(LayerWeights{.routed = problem.routed, .shared = problem.shared});
  return action(
      moiety_problem{sizeof(moiety_problem), to_c(problem.device), &config, &weights, problem.threads, problem.hooked});
}

class CRunner : public Runner {
 public:
  CRunner(const moiety_backend& table, const std::string& name, const Problem& problem)
      : table_(table), name_(name), state_(table.user) {
    if (table_.prepare == nullptr) return;
    check("prepare",
          with_c_problem(problem, [&](const moiety_problem& c) { return table_.prepare(table_.user, &c, &state_); }));
  }
  CRunner(const CRunner&) = delete;
  CRunner& operator=(const CRunner&) = delete;
  ~CRunner() override {
    if (table_.release != nullptr) table_.release(state_);
  }

  std::size_t workspace_bytes(std::int64_t tokens) const override {
    return table_.workspace_bytes == nullptr ? 0 : table_.workspace_bytes(state_, tokens);
  }

  void run(const Call& call) const override {
    const moiety_batch batch = to_c(call.batch);
    HookBridge bridge{call};
    const moiety_call c{.struct_size = sizeof(c),
                        .batch = &batch,
                        .workspace = call.workspace.data,
                        .workspace_bytes = call.workspace.bytes,
                        .stream = call.stream.handle,
                        .after_gate_up = call.hooks.after_gate_up ? HookBridge::invoke<&Hooks::after_gate_up> : nullptr,
                        .after_down = call.hooks.after_down ? HookBridge::invoke<&Hooks::after_down> : nullptr,
                        .hook_user = &bridge};
    const moiety_status status = table_.run(state_, &c);
    if (bridge.thrown) std::rethrow_exception(bridge.thrown);
    check("run", status);
  }

  std::size_t copied_bytes() const override { return table_.copied_bytes == nullptr ? 0 : table_.copied_bytes(state_); }

  void weights_changed(Stream stream) override {
    if (table_.weights_changed != nullptr) check("weights_changed", table_.weights_changed(state_, stream.handle));
  }

 private:
  void check(const char* function, moiety_status status) const {
    if (status != MOIETY_OK) throw CallbackFailed(text("the back end '{}': {} returned {}", name_, function, status));
  }

  moiety_backend table_;
  std::string name_;
  void* state_;
};

class CBackend : public Backend {
 public:
  explicit CBackend(const moiety_backend& table) : table_(table), name_(required(table.name, "backend.name")) {
    required(table.run, "backend.run");
  }

  std::string name() const override { return name_; }

  std::optional<std::string> why_not(const Problem& problem) const override {
    if (table_.why_not == nullptr) return std::nullopt;
    const char* reason =
        with_c_problem(problem, [&](const moiety_problem& c) { return table_.why_not(table_.user, &c); });
    return reason == nullptr ? std::nullopt : std::optional<std::string>(reason);
  }

  std::unique_ptr<Runner> prepare(const Problem& problem) const override {
    return std::make_unique<CRunner>(table_, name_, problem);
  }

 private:
  moiety_backend table_;
  std::string name_;
};

}  // namespace

std::function<void(const HookCall&)> to_hook(moiety_hook hook, void* user, const char* name) {
  if (hook == nullptr) return {};
  return [=](const HookCall& call) {
    const moiety_batch batch = to_c(call.batch);
    const moiety_hook_call c{sizeof(c), &batch, to_c(call.input), to_c(call.values), call.stream.handle, call.shared};
    const moiety_status status = hook(user, &c);
    if (status != MOIETY_OK) throw CallbackFailed(text("the hook {} returned {}", name, status));
  };
}

}  // namespace moiety::c_api

using namespace moiety::c_api;

void moiety_backend_init(moiety_backend* backend, size_t struct_size) { write_struct(backend, struct_size, {}); }

moiety_status moiety_register_backend(const moiety_backend* backend) {
  return guarded([&] {
    moiety::register_backend(std::make_shared<CBackend>(read_struct(backend, "backend", moiety_backend_init)));
  });
}
