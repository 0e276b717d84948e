// Ranks as the threads of one process. Values on a GPU pass through the host.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "moiety/communicator.hpp"
#include "moiety/error.hpp"
#include "support/tensors.hpp"

namespace moiety::test {

/// Where the threads of a group hand each other their bytes.
struct Meeting {
  using Bytes = std::vector<std::uint8_t>;

  std::mutex mutex;
  std::condition_variable all_here;
  std::map<int, Bytes> arriving;
  std::map<int, Bytes> complete;
  int rounds = 0;
};

/// It can send only the same message to every rank, and throws unless all ranks' messages have one size.
class ThreadRank final : public Communicator {
 public:
  ThreadRank(int rank, int size, Device device, std::shared_ptr<Meeting> meeting = std::make_shared<Meeting>(),
             bool synchronous = true)
      : Communicator(rank, size, device), meeting_(std::move(meeting)), synchronous_(synchronous) {}

  bool synchronous() const override { return synchronous_; }

 protected:
  Ticket on_all_reduce(const TensorView& values, Stream stream) override {
    std::vector<float> sum(values.elements());
    for (const auto& [rank, bytes] : gather(values.data, sum.size() * sizeof(float), stream)) {
      std::ranges::transform(sum, std::span(reinterpret_cast<const float*>(bytes.data()), sum.size()), sum.begin(),
                             std::plus<>());
    }
    copy(values, TensorView::contiguous(sum.data(), DType::kF32, {}, shape_of(values)), stream);
    return 0;
  }

  Ticket on_exchange(std::span<const Message> sends, std::span<const Message> receives, Stream stream) override {
    const std::map<int, Meeting::Bytes> all = gather(sends[0].data, sends[0].bytes, stream);
    for (const auto& [peer, data, bytes] : receives) {
      copy(bytes_at(data, bytes, device()), bytes_at(all.at(peer).data(), bytes, {}), stream);
    }
    return 0;
  }

  void on_wait(Ticket /*ticket*/, Stream /*stream*/) override {}

 private:
  static TensorView bytes_at(const void* data, std::size_t bytes, Device device) {
    return TensorView::contiguous(data, DType::kU8, device, {static_cast<std::int64_t>(bytes)});
  }

  std::map<int, Meeting::Bytes> gather(const void* data, std::size_t bytes, Stream stream) {
    Meeting::Bytes own(bytes);
    copy(bytes_at(own.data(), bytes, {}), bytes_at(data, bytes, device()), stream);
    Meeting& all = *meeting_;
    std::unique_lock lock(all.mutex);
    all.arriving[rank()] = std::move(own);
    const int round = all.rounds;
    if (std::ssize(all.arriving) == size()) {
      all.complete = std::exchange(all.arriving, {});
      ++all.rounds;
      all.all_here.notify_all();
    }
    if (!all.all_here.wait_for(lock, std::chrono::seconds(20), [&] { return all.rounds > round; })) {
      throw Error(ErrorCode::kCommunication, "a rank did not come");
    }
    if (std::ranges::any_of(all.complete, [&](const auto& entry) { return entry.second.size() != bytes; })) {
      throw Error(ErrorCode::kCommunication, "the ranks' messages do not match");
    }
    return all.complete;
  }

  std::shared_ptr<Meeting> meeting_;
  bool synchronous_;
};

}  // namespace moiety::test
