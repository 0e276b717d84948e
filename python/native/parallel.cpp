#include "parallel.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <utility>

#include "moiety/detail/failure.hpp"
#include "moiety/dispatcher.hpp"
#include "moiety/error.hpp"

namespace moiety::python {
namespace {

/// A Python object that C++ may let go of without the GIL.
class Held {
 public:
  explicit Held(nb::object object) : object_(std::move(object)) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    const Locked locked;
    object_.reset();
  }
  auto operator[](const char* name) const { return object_.attr(name); }

 private:
  nb::object object_;
};

class PythonCommunicator final : public Communicator {
 public:
  PythonCommunicator(nb::object transport, int rank, int size, Device device, bool synchronous)
      : Communicator(rank, size, device), transport_(std::move(transport)), synchronous_(synchronous) {}

  bool synchronous() const override { return synchronous_; }

 protected:
  Ticket on_exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream) override {
    return ask([&] { return transport_["exchange"](to_list(sends), to_list(receives), to_number(stream)); });
  }
  Ticket on_all_reduce(const TensorView& values, Stream stream) override {
    return ask([&] { return transport_["all_reduce"](View{values, nb::none()}, to_number(stream)); });
  }
  void on_wait(Ticket ticket, Stream stream) override {
    ask([&] { return transport_["wait"](ticket, to_number(stream)); });
  }
  void on_abort() noexcept override {
    const Locked locked;
    transport_["abort"]();
  }

 private:
  nb::list to_list(std::span<const Message> messages) const {
    nb::list list;
    for (const auto& [peer, data, bytes] : messages) {
      const TensorView view = TensorView::contiguous(data, DType::kU8, device(), {static_cast<std::int64_t>(bytes)});
      list.append(nb::make_tuple(peer, View{view, nb::none()}));
    }
    return list;
  }

  template <class Call>
  Ticket ask(Call call) const {
    const Locked locked;
    try {
      const nb::object ticket = outliving_python(call);
      return ticket.is_none() ? 0 : nb::cast<Ticket>(ticket);
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      throw Error(ErrorCode::kCommunication,
                  "rank " + std::to_string(rank()) +
                      ": another rank failed, or did not answer in time: " + nb::str(error.value()).c_str());
    }
  }

  Held transport_;
  bool synchronous_;
};

/// How a dispatcher written in Python reaches the experts.
struct RunningDispatch {
  std::weak_ptr<const DispatchCall> call;

  void run_experts(const nb::dict& arrays) const {
    const std::shared_ptr<const DispatchCall> running = call.lock();
    if (running == nullptr) refuse("call", "it has already ended");
    const Batch batch = from_dict<Batch>(arrays, {.adapters = {.ranks = running->batch.adapters.ranks},
                                                  .shared_weights = running->batch.shared_weights});
    const Unlocked unlocked;
    running->run_experts(batch);
  }
};

class PythonTrip final : public Trip {
 public:
  // The registry outlives the interpreter, so nobody owns `start`.
  PythonTrip(nb::handle start, const DispatchCall& call) : call_(std::make_shared<DispatchCall>(call)) {
    const Locked locked;
    trip_.emplace(call_python(start, RunningDispatch{call_}, to_dict(call.batch), nb::find(*call.problem.group),
                              View{call.problem.owners, nb::none()}));
  }

  Batch receive() override { return {}; }
  void send_back() override { step("run_experts"); }
  void finish() override { step("combine"); }

 private:
  void step(const char* name) const {
    const Locked locked;
    call_python((*trip_)[name]);
  }

  std::shared_ptr<const DispatchCall> call_;
  std::optional<Held> trip_;
};

class PythonDispatcher final : public Dispatcher {
 public:
  explicit PythonDispatcher(nb::handle start) : start_(start) {}
  std::unique_ptr<Trip> dispatch(const DispatchCall& call) const override {
    return std::make_unique<PythonTrip>(start_, call);
  }

 private:
  nb::handle start_;
};

void bind_communicator(nb::module_& module) {
  using Shared = std::shared_ptr<Communicator>;
  nb::class_<Communicator>(module, "Communicator", nb::dynamic_attr())
      .def_static("over",
                  [](nb::object transport, int rank, int size, const std::string& device, bool synchronous) -> Shared {
                    return std::make_shared<PythonCommunicator>(std::move(transport), rank, size, Device::parse(device),
                                                                synchronous);
                  })
      .def_static("nccl",
                  [](const nb::bytes& id_bytes, int rank, int size, const std::string& device, double timeout) {
                    NcclId id{};
                    if (id_bytes.size() != id.size()) refuse("id", "it did not come from make_nccl_id");
                    std::memcpy(id.data(), id_bytes.data(), id.size());
                    const Unlocked unlocked;
                    return connect_nccl(id, rank, size, Device::parse(device), std::chrono::duration<double>(timeout));
                  })
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size)
      .def_prop_ro("device", [](const Communicator& self) { return self.device().name(); })
      .def("check", &Communicator::check);
  module.def("make_nccl_id", [] {
    const NcclId id = make_nccl_id();
    return nb::bytes(id.data(), id.size());
  });
}

}  // namespace

Steps::Steps(const Layer& layer, const Callee& callee, nb::dict arrays, std::vector<std::int64_t> token_counts,
             Stream stream)
    : layer_(layer),
      stream_(stream),
      token_counts_(std::move(token_counts)),
      call_(callee, std::move(arrays), stream),
      batch_(call_.batch<LayerBatch>()),
      workspace_(call_.workspace(layer.workspace_bytes(batch_.input.shape[0]))) {
  batch_.token_counts = token_counts_;
  call_.suspend();
}

Steps::~Steps() {
  call_.resume();
  const Unlocked unlocked;
  pending_.reset();
}

template <class Step>
void Steps::resumed(Step step) {
  call_.resume();
  const std::unique_ptr<PythonCall, void (*)(PythonCall*)> suspend(&call_, [](PythonCall* call) { call->suspend(); });
  const Unlocked unlocked;
  step();
}

void Steps::dispatch(bool whole) {
  resumed([&] {
    if (whole) return layer_.forward(batch_, workspace_, stream_);
    pending_ = layer_.dispatch(batch_, workspace_, stream_);
  });
}

void Steps::decline(const std::string& reason, bool whole) {
  resumed([&] { pending_ = detail::Failure::decline(layer_, reason, stream_, whole); });
}

void Steps::run_experts() {
  resumed([&] { pending_.value().run_experts(); });
}

void Steps::combine() {
  resumed([&] {
    if (pending_) pending_->combine();
    call_.finish();
  });
}

void bind_parallel(nb::module_& module) {
  bind_communicator(module);
  nb::class_<Steps>(module, "Steps")
      .def("dispatch", &Steps::dispatch)
      .def("decline", &Steps::decline)
      .def("run_experts", &Steps::run_experts)
      .def("combine", &Steps::combine);
  nb::class_<RunningDispatch>(module, "RunningDispatch").def("run_experts", &RunningDispatch::run_experts);

  module.def("report_failure", [](const nb::dict& values, const std::string& reason, std::uintptr_t stream) {
    const auto options = from_dict<ParallelOptions>(values);
    const Unlocked unlocked;
    detail::Failure::report(options, reason, to_stream(stream));
  });
  module.def("headers_sent", detail::Failure::headers_sent);
  module.def("dispatcher_names", dispatcher_names);
  module.def("register_dispatcher", [](const std::string& name, nb::object start, bool same_tokens) {
    const auto prepare = [start = start.release()](const DispatchProblem& /*problem*/) {
      return std::make_unique<PythonDispatcher>(start);
    };
    register_dispatcher(name, prepare, same_tokens);
  });
  module.def("register_fused_dispatch",
             [](const std::string& dispatcher, const std::string& backend, nb::object start) {
               register_fused_dispatch(dispatcher, backend, [start = start.release()](const DispatchCall& call) {
                 PythonTrip(start, call).finish();
               });
             });
}

}  // namespace moiety::python
