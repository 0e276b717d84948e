#pragma once

#include <algorithm>
#include <memory>
#include <utility>

#include "core/linear_runner.hpp"
#include "core/text.hpp"
#include "layer/checks/call_checks.hpp"

namespace moiety {

/// A runner, and the longest piece of a batch that its workspace may serve.
class ChunkedRunner {
 public:
  ChunkedRunner() = default;
  ChunkedRunner(std::unique_ptr<LinearRunner> runner, std::size_t cap) : runner_(std::move(runner)) {
    if (runner_ == nullptr) return;
    const auto bytes_for = [&](std::int64_t tokens) { return with_room_to_align(runner_->workspace_bytes(tokens)); };
    if (cap > 0 && bytes_for(1) > cap) {
      fail(ErrorCode::kInvalidArgument, "max_workspace_bytes: it is {}, and one token needs {}", cap, bytes_for(1));
    }
    chunk_ = runner_->most_tokens();
    while (cap > 0 && bytes_for(chunk_) > cap) chunk_ /= 2;
  }

  explicit operator bool() const { return runner_ != nullptr; }
  const LinearRunner* operator->() const { return runner_.get(); }

  std::size_t workspace_bytes(std::int64_t tokens) const {
    check_tokens(tokens, 0);
    return tokens == 0 ? 0 : runner_->workspace_bytes(std::min(tokens, chunk_));
  }

  void run(const LinearBatch& batch, const SlotLookup& slots, Workspace workspace, Stream stream) const {
    const std::int64_t tokens = batch.input.shape[0];
    for (std::int64_t first = 0; first < tokens; first += chunk_) {
      runner_->run({batch, slots, first, std::min(chunk_, tokens - first), workspace.data, stream});
    }
  }

 private:
  std::unique_ptr<LinearRunner> runner_;
  std::int64_t chunk_ = 0;
};

}  // namespace moiety
