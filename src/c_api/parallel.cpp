#include "c_api/parallel.hpp"

#include <cstring>
#include <vector>

#include "c_api/convert.hpp"
#include "c_api/growable.hpp"
#include "c_api/handle.hpp"

struct moiety_communicator {
  std::shared_ptr<moiety::Communicator> shared;
};

struct moiety_pending_call {
  moiety::PendingCall call;
};

namespace moiety::c_api {
namespace {

static_assert(MOIETY_NCCL_ID_BYTES == sizeof(NcclId));

class CCommunicator final : public Communicator {
 public:
  explicit CCommunicator(const moiety_transport& table)
      : Communicator(table.rank, table.size, from_c(table.device)), table_(table) {
    required(table.exchange, "transport.exchange");
    required(table.all_reduce, "transport.all_reduce");
    check_reserved(table, "transport");
  }
  ~CCommunicator() override {
    if (table_.release != nullptr) table_.release(table_.user);
  }

  bool synchronous() const override { return table_.synchronous != 0 || Communicator::synchronous(); }

 protected:
  Ticket on_exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream) override {
    std::vector<moiety_message> all;
    for (const std::span side : {sends, receives}) {
      for (const auto& [peer, data, bytes] : side) all.push_back({data, bytes, peer});
    }
    Ticket ticket = 0;
    require("exchange", table_.exchange(table_.user, all.data(), sends.size(), all.data() + sends.size(),
                                        receives.size(), stream.handle, &ticket));
    return ticket;
  }

  Ticket on_all_reduce(const TensorView& values, Stream stream) override {
    const moiety_tensor tensor = to_c(values);
    Ticket ticket = 0;
    require("all_reduce", table_.all_reduce(table_.user, &tensor, stream.handle, &ticket));
    return ticket;
  }

  void on_wait(Ticket ticket, Stream stream) override {
    if (table_.wait != nullptr) require("wait", table_.wait(table_.user, ticket, stream.handle));
  }

  void on_abort() noexcept override {
    if (table_.abort != nullptr) table_.abort(table_.user);
  }

 private:
  void require(const char* function, moiety_status status) const {
    if (status == MOIETY_OK) return;
    fail(ErrorCode::kCommunication, "rank {}: the transport's {} returned {}", rank(), function, status);
  }

  moiety_transport table_;
};

std::shared_ptr<Communicator> shared_of(const moiety_communicator* given) {
  return given == nullptr ? nullptr : given->shared;
}

}  // namespace

ParallelOptions from_c(const moiety_parallel* given) {
  if (given == nullptr) return {};
  const moiety_parallel c = read_struct(given, "parallel", moiety_parallel_init);
  ParallelOptions options{.expert_group = shared_of(c.expert_group),
                          .tensor_group = shared_of(c.tensor_group),
                          .capacity = c.capacity,
                          .peer_capacity = c.peer_capacity,
                          .payload = to_enum<Payload>(c.payload, "payload"),
                          .reduction = to_enum<Reduction>(c.reduction, "reduction"),
                          .overlap = to_enum<Overlap>(c.overlap, "overlap"),
                          .fully_sharded_adapters = c.fully_sharded_adapters != 0};
  if (c.dispatcher != nullptr) options.dispatcher = c.dispatcher;
  if (c.placement == nullptr) return options;
  const std::int32_t* next = c.placement;
  for (int rank = 0; rank < required(c.expert_group, "expert_group")->shared->size(); ++rank) {
    const std::size_t count = required(c.placement_counts, "placement_counts")[rank];
    options.placement.emplace_back(next, next + count);
    next += count;
  }
  return options;
}

}  // namespace moiety::c_api

using namespace moiety;
using namespace moiety::c_api;

void moiety_transport_init(moiety_transport* transport, size_t struct_size) {
  write_struct(transport, struct_size, {});
}

void moiety_parallel_init(moiety_parallel* parallel, size_t struct_size) {
  write_struct(parallel, struct_size, {.overlap = static_cast<std::int32_t>(ParallelOptions().overlap)});
}

moiety_status moiety_communicator_create(const moiety_transport* transport, moiety_communicator** communicator) {
  return guarded([&] {
    *required(communicator, "communicator") = nullptr;
    const moiety_transport table = read_struct(transport, "transport", moiety_transport_init);
    *communicator = new moiety_communicator{std::make_shared<CCommunicator>(table)};
  });
}

moiety_status moiety_make_nccl_id(void* id) {
  return guarded([&] { std::memcpy(required(id, "id"), make_nccl_id().data(), sizeof(NcclId)); });
}

moiety_status moiety_connect_nccl(const void* id, int32_t rank, int32_t size, moiety_device device,
                                  double timeout_seconds, moiety_communicator** communicator) {
  return guarded([&] {
    *required(communicator, "communicator") = nullptr;
    NcclId bytes{};
    std::memcpy(bytes.data(), required(id, "id"), bytes.size());
    const std::chrono::duration<double> timeout(timeout_seconds);
    *communicator = new moiety_communicator{connect_nccl(bytes, rank, size, from_c(device), timeout)};
  });
}

moiety_status moiety_communicator_check(const moiety_communicator* communicator) {
  return guarded([&] { required(communicator, "communicator")->shared->check(); });
}

void moiety_communicator_destroy(moiety_communicator* communicator) { delete communicator; }

moiety_status moiety_dispatch(moiety_layer* layer, const moiety_batch* batch, void* workspace, size_t workspace_bytes,
                              moiety_stream stream, moiety_pending_call** call) {
  return guarded([&] {
    *required(call, "call") = nullptr;
    const Layer& whole = whole_layer(layer, "which send nothing");
    *call = new moiety_pending_call{whole.dispatch(layer_batch_from_c(batch), {workspace, workspace_bytes}, {stream})};
  });
}

moiety_status moiety_run_experts(moiety_pending_call* call) {
  return guarded([&] { required(call, "call")->call.run_experts(); });
}

moiety_status moiety_combine(moiety_pending_call* call) {
  const std::unique_ptr<moiety_pending_call> ending(call);
  return guarded([&] { required(call, "call")->call.combine(); });
}
