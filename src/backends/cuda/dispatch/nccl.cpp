// Transfers run on a stream of their own. NCCL has no time-out, so a thread watches them.
//
// NCCL can be aborted safely only if the communicator is non-blocking and no thread is inside a call on it. So every
// call is made under a mutex and returns at once, and a caller that must wait for NCCL polls, outside that mutex.
#include <atomic>
#include <condition_variable>
#include <future>
#include <map>
#include <thread>
#include <utility>
#include <vector>

#include "backends/cuda/dispatch/nccl_library.hpp"
#include "backends/cuda/dispatch/progress.hpp"
#include "backends/cuda/runtime/api.hpp"
#include "backends/cuda/runtime/memory.hpp"
#include "core/group_state.hpp"
#include "core/runtime.hpp"

namespace moiety {
namespace cuda {
namespace {

using Seconds = std::chrono::duration<double>;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kWatchPeriod{50};

// A rank that has found that the ranks differ waits so long before it aborts. Every rank has begun to exchange that
// header by then, and so gets to finish it and to name the same cause.
constexpr std::chrono::milliseconds kAbortDelay{500};
// An abort ends NCCL's kernels at once, but returns only when they have left their stream. They may be queued behind
// those of a communicator that this thread is to abort next.
constexpr std::chrono::seconds kLongestAbort{5};

std::future<void> start_abort(Nccl::Comm comm) {
  std::packaged_task task([comm] { Nccl::library().abort(comm); });
  std::future ended = task.get_future();
  std::thread(std::move(task)).detach();
  return ended;
}

Nccl::Comm join(const NcclId& id, int rank, int size, Device device, Seconds timeout) {
  const Nccl& nccl = Nccl::library();
  const DeviceGuard guard(device.index);
  const Clock::time_point start = Clock::now();
  Nccl::Config config{.blocking = 0};
  Nccl::Comm comm = nullptr;
  Nccl::Result state = nccl.init_rank(&comm, size, id, rank, &config);
  while (state == Nccl::kInProgress && Clock::now() - start < timeout) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    nccl.async_error(comm, &state);
  }
  if (state == Nccl::kSuccess) return comm;
  start_abort(comm).wait_for(kLongestAbort);
  nccl.check(state, "connect the ranks");
  fail(ErrorCode::kCommunication, "rank {} of {}: not every rank joined within {} s", rank, size, timeout.count());
}

// Kernels of two communicators that start in different orders on two GPUs may wait for each other for ever. So all of a
// GPU's communicators share one stream, which runs their transfers in the order of the host's calls.
struct TransferQueue {
  /// Captured transfers have a stream apart, since a stream that has joined a capture takes no other work.
  static TransferQueue& of(Device device, bool captured) {
    static auto& queues_mutex = *new std::mutex;
    static auto& queues = *new std::map<std::pair<int, bool>, TransferQueue>;
    const std::lock_guard lock(queues_mutex);
    return queues.try_emplace({device.index, captured}, device).first->second;
  }

  explicit TransferQueue(Device device) {
    const DeviceGuard guard(device.index);
    int lowest = 0;
    int highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the streams' priorities");
    check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, highest), "make a stream");
  }

  cudaStream_t stream = nullptr;
  std::mutex mutex;  // held while one transfer is queued
};

// What the marks use. A captured graph may outlive the communicator, and then so does this.
struct Marks {
  explicit Marks(const Communicator& group)
      : words(DType::kI32, group.device(), {2}), state(detail::GroupState::of(group)) {
    new (progress) TransferProgress();
    runtime_of(group.device()).fill(counters(), 0, words.bytes(), {});
    synchronize(group.device());
  }
  std::uint32_t* counters() const { return static_cast<std::uint32_t*>(words.view().data); }

  PinnedBuffer pinned{sizeof(TransferProgress)};
  TransferProgress* progress = static_cast<TransferProgress*>(pinned.data());
  Tensor words;
  std::shared_ptr<detail::GroupState> state;
};

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const NcclId& id, int rank, int size, Device device, Seconds timeout)
      : Communicator(rank, size, device),
        timeout_(timeout),
        marks_(std::make_unique<Marks>(*this)),
        eager_queue_(TransferQueue::of(device, false)),
        captured_queue_(TransferQueue::of(device, true)),
        comm_(join(id, rank, size, device, timeout)),
        watchdog_([this] { watch(); }) {}

  ~NcclCommunicator() override {
    const RelaxedCapture relaxed;
    cudaStreamSynchronize(eager_queue_.stream);
    {
      const std::lock_guard lock(watch_mutex_);
      closing_ = true;
    }
    wake_.notify_one();
    watchdog_.join();
    // NCCL would wait here until the graphs that hold its transfers are destroyed.
    if (captured_) {
      marks_->progress->released = 1;
      std::ignore = marks_.release();
    } else if (!aborted()) {
      nccl_.destroy(comm_);
    }
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

 protected:
  Ticket on_exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream) override {
    return transfer(stream, receives, "exchange messages", [&](cudaStream_t on) {
      Nccl::Result result = nccl_.group_start();
      const auto keep_failure = [&](Nccl::Result next) { result = Nccl::failed(result) ? result : next; };
      for (const auto& [peer, data, bytes] : sends)
        keep_failure(nccl_.send(data, bytes, Nccl::kUint8, peer, comm_, on));
      for (const auto& [peer, data, bytes] : receives) {
        keep_failure(nccl_.receive(data, bytes, Nccl::kUint8, peer, comm_, on));
      }
      keep_failure(nccl_.group_end());
      return result;
    });
  }

  Ticket on_all_reduce(const TensorView& values, Stream stream) override {
    const int type = values.dtype == DType::kBF16  ? Nccl::kBfloat16
                     : values.dtype == DType::kF16 ? Nccl::kFloat16
                                                   : Nccl::kFloat32;
    const Message all{rank(), values.data, static_cast<std::size_t>(values.elements() * size_of(values.dtype))};
    return transfer(stream, {&all, 1}, "all-reduce", [&](cudaStream_t on) {
      return nccl_.all_reduce(values.data, values.data, values.elements(), type, Nccl::kSum, comm_, on);
    });
  }

  void on_wait(Ticket ticket, Stream stream) override {
    const DeviceGuard guard(device().index);
    cuda::check(cudaStreamWaitEvent(native(stream), events_.at(ticket)), "wait for a transfer");
    free_tickets_.push_back(ticket);
  }

  void on_abort() noexcept override {
    if (marks_->state->halt()) std::this_thread::sleep_for(kAbortDelay);
    {
      const std::lock_guard nobody_inside(comm_mutex_);
      marks_->progress->aborted = 1;
    }
    const std::future ended = start_abort(comm_);
    ended.wait_for(kWatchPeriod);  // NCCL has told its kernels and proxies to stop by now
    marks_->progress->released = 1;
    // With captured transfers, NCCL goes on to wait until their graphs are destroyed.
    if (!captured_) ended.wait_for(kLongestAbort);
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

  // Throws if `comm_` is gone.
  template <class Call>
  Nccl::Result inside_nccl(Call call) {
    const std::lock_guard lock(comm_mutex_);
    check();
    return call();
  }

  Nccl::Result state_of_nccl() const {
    Nccl::Result state = Nccl::kSuccess;
    const Nccl::Result asked = nccl_.async_error(comm_, &state);
    return Nccl::failed(asked) ? asked : state;
  }

  // Returns once NCCL's kernel is on the stream. That waits for no GPU, but the first transfer of its kind waits for
  // the other ranks to connect.
  template <class Enqueue>
  void enqueue_in_time(const char* what, Enqueue enqueue) {
    const Clock::time_point start = Clock::now();
    Nccl::Result state = inside_nccl(enqueue);
    while (state == Nccl::kInProgress) {
      if (Clock::now() - start > timeout_) fail(ErrorCode::kCommunication, "{}", timed_out());
      std::this_thread::yield();
      state = inside_nccl([&] { return state_of_nccl(); });
    }
    nccl_.check(state, what);
  }

  template <class Enqueue>
  Ticket transfer(Stream stream, std::span<const Message> received, const char* what, Enqueue enqueue) {
    const DeviceGuard guard(device().index);
    const bool captured = runtime_of(device()).is_capturing(stream);
    if (captured) captured_ = true;
    TransferQueue& queue = captured ? captured_queue_ : eager_queue_;
    const std::lock_guard in_order(queue.mutex);
    const Ticket ticket = take_ticket();
    cuda::check(cudaEventRecord(events_[ticket], native(stream)), "start a transfer");
    cuda::check(cudaStreamWaitEvent(queue.stream, events_[ticket]), "start a transfer");
    mark_start(marks_->progress, marks_->counters(), marks_->state->halted(), {queue.stream});
    enqueue_in_time(what, [&] { return enqueue(queue.stream); });
    mark_end(marks_->progress, marks_->counters(), received, {queue.stream});
    cuda::check(cudaEventRecord(events_[ticket], queue.stream), "start a transfer");
    return ticket;
  }

  std::string timed_out() const { return text("another rank did not answer within {} s", timeout_.count()); }

  const char* async_error() {
    const std::lock_guard lock(comm_mutex_);
    const Nccl::Result state = aborted() ? Nccl::kSuccess : state_of_nccl();
    return Nccl::failed(state) ? nccl_.error_string(state) : nullptr;
  }

  void watch() {
    const TransferProgress& progress = *marks_->progress;
    std::uint32_t finished = 0;
    Clock::time_point moved = Clock::now();
    std::unique_lock lock(watch_mutex_);
    while (!wake_.wait_for(lock, kWatchPeriod, [&] { return closing_; }) && !aborted()) {
      const Clock::time_point now = Clock::now();
      if (std::exchange(finished, progress.finished) != finished || progress.started == finished) moved = now;
      if (const std::optional<Verdict> halt = marks_->state->halt()) {
        abort(describe(*halt));
      } else if (now - moved > timeout_) {
        abort(timed_out());
      } else if (const char* error = now != moved ? async_error() : nullptr) {
        abort(text("NCCL lost another rank: {}", error));
      }
    }
  }

  const Nccl& nccl_ = Nccl::library();
  const Seconds timeout_;
  std::unique_ptr<Marks> marks_;
  TransferQueue& eager_queue_;
  TransferQueue& captured_queue_;
  Nccl::Comm comm_;
  std::vector<cudaEvent_t> events_;  // by ticket
  std::vector<Ticket> free_tickets_;
  std::atomic<bool> captured_ = false;

  std::mutex comm_mutex_;  // held inside every call on `comm_` but the abort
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
