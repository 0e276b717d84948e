#include "backends/cuda/runtime/graphs.hpp"

#include <unistd.h>

#include <cstdlib>
#include <limits>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace moiety::cuda {
namespace {

using Held = std::shared_ptr<const void>;

// CUDA reports that a graph is gone in a callback, which may not call CUDA. Destroying a layer does call it. So the
// callback only queues what the graph held, and a thread of ours drops it.
class Releaser {
 public:
  static Releaser& instance() {
    static auto& releaser = *new Releaser;
    return releaser;
  }

  void release(Held object) {
    const std::lock_guard lock(queue_mutex_);
    queue_.push_back(std::move(object));
    if (!std::exchange(running_, true)) std::thread(&Releaser::run, this).detach();
  }

 private:
  // That thread must not be inside CUDA while the process ends. It holds `drop_mutex_` while it drops, and this exit
  // handler takes the mutex for good. The handler runs before CUDA's own, which was registered earlier. A forked child
  // has no such thread, and may have inherited the mutex locked, so it skips this.
  Releaser() {
    std::atexit([] {
      if (getpid() == instance().process_) instance().drop_mutex_.lock();
    });
  }

  void run() {
    while (true) {
      const std::lock_guard dropping(drop_mutex_);
      std::vector<Held> dropped;
      const std::lock_guard lock(queue_mutex_);
      std::swap(dropped, queue_);
      running_ = !dropped.empty();
      if (!running_) return;
    }
  }

  const pid_t process_ = getpid();
  std::mutex drop_mutex_;
  std::mutex queue_mutex_;
  std::vector<Held> queue_;
  bool running_ = false;
};

void on_graph_gone(void* held) {
  const std::unique_ptr<Held> object(static_cast<Held*>(held));
  Releaser::instance().release(std::move(*object));
}

}  // namespace

Capture capture_of(Stream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;  // NOLINT(google-runtime-int)
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(native(stream), &status, &id, &graph), "query the stream");
  if (status == cudaStreamCaptureStatusNone) return {};
  // A capture that has failed has neither an id nor a graph.
  if (status == cudaStreamCaptureStatusInvalidated) return {std::numeric_limits<std::uint64_t>::max()};
  return {id + 1, graph};
}

void keep_for_graph(Held object, cudaGraph_t graph) {
  if (graph == nullptr) return;
  Releaser::instance();  // before any callback, which may come while the process ends
  auto* held = new Held(std::move(object));
  cudaUserObject_t handle = nullptr;
  const cudaError_t status = cudaUserObjectCreate(&handle, held, on_graph_gone, 1, cudaUserObjectNoDestructorSync);
  if (status != cudaSuccess) delete held;
  check(status, "tie a layer to a graph");
  check(cudaGraphRetainUserObject(graph, handle, 1, cudaGraphUserObjectMove), "tie a layer to a graph");
}

}  // namespace moiety::cuda
