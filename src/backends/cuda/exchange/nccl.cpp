// Transfers run on a stream of their own. NCCL has no time-out, so a thread watches them.
#include <atomic>
#include <condition_variable>
#include <future>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cuda/exchange/nccl_library.hpp"
#include "backends/cuda/exchange/progress.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/runtime/memory.hpp"
#include "core/runtime.hpp"

namespace moiety {
namespace cuda {
namespace {

using Seconds = std::chrono::duration<double>;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kWatchPeriod{50};

// NCCL blocks until every rank has joined. If one never does, the thread stays behind.
Nccl::Comm join(const NcclId& id, int rank, int size, Device device, Seconds timeout) {
  const Nccl& nccl = Nccl::library();
  std::packaged_task task([=, &nccl] {
    check(cudaSetDevice(device.index), "select the GPU");
    Nccl::Comm comm = nullptr;
    nccl.check(nccl.init_rank(&comm, size, id, rank), "connect the ranks");
    return comm;
  });
  std::future joined = task.get_future();
  std::thread(std::move(task)).detach();
  if (joined.wait_for(timeout) != std::future_status::ready) {
    fail(ErrorCode::kCommunication, "rank {} of {}: not every rank joined within {} s", rank, size, timeout.count());
  }
  return joined.get();
}

// What the marks use. A captured graph may outlive the communicator, and then so does this.
struct Marks {
  explicit Marks(Device device) : words(DType::kI32, device, {2}) {
    new (progress) Progress();
    runtime_of(device).fill(counters(), 0, words.bytes(), {});
    synchronize(device);
  }
  std::uint32_t* counters() const { return static_cast<std::uint32_t*>(words.view().data); }

  PinnedBuffer pinned{sizeof(Progress)};
  Progress* progress = static_cast<Progress*>(pinned.data());
  Tensor words;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const NcclId& id, int rank, int size, Device device, Seconds timeout)
      : Communicator(rank, size, device),
        timeout_(timeout),
        marks_(std::make_unique<Marks>(device)),
        comm_(join(id, rank, size, device, timeout)) {
    const DeviceGuard guard(device.index);
    int lowest = 0;
    int highest = 0;
    cuda::check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the streams' priorities");
    cuda::check(cudaStreamCreateWithPriority(&own_, cudaStreamNonBlocking, highest), "make a stream");
    watchdog_ = std::thread([this] { watch(); });
  }

  ~NcclCommunicator() override {
    cudaStreamSynchronize(own_);
    {
      const std::lock_guard lock(watch_mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    watchdog_.join();
    // NCCL would wait here until the graphs that hold its transfers are destroyed.
    if (captured_) {
      std::ignore = marks_.release();
    } else if (!aborted()) {
      nccl_.destroy(comm_);
    }
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
    cudaStreamDestroy(own_);
  }

 protected:
  Ticket on_exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream) override {
    return transfer(stream, receives, [&] {
      Nccl::Result result = nccl_.group_start();
      const auto keep_first = [&](Nccl::Result next) { result = result == Nccl::kSuccess ? next : result; };
      for (const auto& [peer, data, bytes] : sends)
        keep_first(nccl_.send(data, bytes, Nccl::kUint8, peer, comm_, own_));
      for (const auto& [peer, data, bytes] : receives) {
        keep_first(nccl_.receive(data, bytes, Nccl::kUint8, peer, comm_, own_));
      }
      keep_first(nccl_.group_end());
      nccl_.check(result, "exchange messages");
    });
  }

  Ticket on_all_reduce(const TensorView& values, Stream stream) override {
    const int type = values.dtype == DType::kBF16  ? Nccl::kBfloat16
                     : values.dtype == DType::kF16 ? Nccl::kFloat16
                                                   : Nccl::kFloat32;
    const Message all{rank(), values.data, static_cast<std::size_t>(values.elements() * size_of(values.dtype))};
    return transfer(stream, {&all, 1}, [&] {
      nccl_.check(nccl_.all_reduce(values.data, values.data, values.elements(), type, Nccl::kSum, comm_, own_),
                  "all-reduce");
    });
  }

  void on_wait(Ticket ticket, Stream stream) override {
    const DeviceGuard guard(device().index);
    cuda::check(cudaStreamWaitEvent(native(stream), events_.at(ticket)), "wait for a transfer");
    free_tickets_.push_back(ticket);
  }

  void on_abort() noexcept override {
    marks_->progress->aborted = 1;
    const std::lock_guard no_polling(comm_mutex_);
    // A call that is inside NCCL gets a moment to leave. If it is stuck there, the abort is what frees it.
    for (int i = 0; i < 20 && host_calls_ % 2 == 1; ++i) std::this_thread::sleep_for(kWatchPeriod);
    // It ends the kernels at once, and then waits for any graphs that hold them to be destroyed.
    std::thread ending([abort = nccl_.abort, comm = comm_] { abort(comm); });
    captured_ ? ending.detach() : ending.join();
  }

 private:
  bool aborted() const { return marks_->progress->aborted != 0; }

  Ticket take_ticket() {
    if (free_tickets_.empty()) {
      cudaEvent_t event = nullptr;
      cuda::check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "make an event");
      events_.push_back(event);
      return std::ssize(events_) - 1;
    }
    const Ticket ticket = free_tickets_.back();
    free_tickets_.pop_back();
    return ticket;
  }

  // Marks the time in which `comm_` is in use, and throws if it is gone.
  template <class Call>
  void inside_nccl(Call call) {
    ++host_calls_;
    const std::unique_ptr<std::atomic<std::uint32_t>, void (*)(std::atomic<std::uint32_t>*)> leave(
        &host_calls_, [](std::atomic<std::uint32_t>* calls) { ++*calls; });
    check();
    call();
  }

  template <class Enqueue>
  Ticket transfer(Stream stream, std::span<const Message> received, Enqueue enqueue) {
    const DeviceGuard guard(device().index);
    if (runtime_of(device()).is_capturing(stream)) captured_ = true;
    const Ticket ticket = take_ticket();
    cuda::check(cudaEventRecord(events_[ticket], native(stream)), "start a transfer");
    cuda::check(cudaStreamWaitEvent(own_, events_[ticket]), "start a transfer");
    mark_start(marks_->progress, marks_->counters(), {own_});
    inside_nccl(enqueue);
    mark_end(marks_->progress, marks_->counters(), received, {own_});
    cuda::check(cudaEventRecord(events_[ticket], own_), "start a transfer");
    return ticket;
  }

  const char* async_error() {
    const std::lock_guard lock(comm_mutex_);
    Nccl::Result error = Nccl::kSuccess;
    if (!aborted()) nccl_.async_error(comm_, &error);
    return error == Nccl::kSuccess || error == Nccl::kInProgress ? nullptr : nccl_.error_string(error);
  }

  void watch() {
    const Progress& progress = *marks_->progress;
    std::uint32_t finished = 0;
    std::uint32_t host_calls = 0;
    Clock::time_point gpu_moved = Clock::now();
    Clock::time_point host_moved = gpu_moved;
    std::unique_lock lock(watch_mutex_);
    while (!wake_.wait_for(lock, kWatchPeriod, [&] { return closing_; }) && !aborted()) {
      const Clock::time_point now = Clock::now();
      if (std::exchange(finished, progress.finished) != finished || progress.started == finished) gpu_moved = now;
      if (std::exchange(host_calls, host_calls_) != host_calls || host_calls % 2 == 0) host_moved = now;
      if (now - std::min(gpu_moved, host_moved) > timeout_) {
        abort(text("another rank did not answer within {} s", timeout_.count()));
      } else if (const char* error = now != gpu_moved ? async_error() : nullptr) {
        abort(text("NCCL lost another rank: {}", error));
      }
    }
  }

  const Nccl& nccl_ = Nccl::library();
  const Seconds timeout_;
  std::unique_ptr<Marks> marks_;
  Nccl::Comm comm_;
  cudaStream_t own_ = nullptr;
  std::vector<cudaEvent_t> events_;  // by ticket
  std::vector<Ticket> free_tickets_;
  std::atomic<bool> captured_ = false;
  std::atomic<std::uint32_t> host_calls_ = 0;  // odd while one is inside NCCL

  std::mutex comm_mutex_;  // keeps the watchdog from `comm_` while it is freed
  std::mutex watch_mutex_;
  std::condition_variable wake_;
  bool closing_ = false;
  std::thread watchdog_;
};

}  // namespace
}  // namespace cuda

NcclId make_nccl_id() {
  const cuda::Nccl& nccl = cuda::Nccl::library();
  NcclId id{};
  nccl.check(nccl.get_unique_id(&id), "make an id");
  return id;
}

std::shared_ptr<Communicator> connect_nccl(const NcclId& id, int rank, int size, Device device, cuda::Seconds timeout) {
  if (device.kind != DeviceKind::kCuda) fail(ErrorCode::kInvalidArgument, "device: NCCL needs a GPU, not the CPU");
  if (!(timeout.count() > 0 && timeout < std::chrono::years(1))) {
    fail(ErrorCode::kInvalidArgument, "timeout: expected more than 0 seconds and under a year, got {}",
         timeout.count());
  }
  return std::make_shared<cuda::NcclCommunicator>(id, rank, size, device, timeout);
}

}  // namespace moiety
