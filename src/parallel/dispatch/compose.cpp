// Dispatchers that are made of others, or of a user's function.
#include <algorithm>
#include <utility>

#include "parallel/dispatch/dispatchers.hpp"

namespace moiety {
namespace {

class NestedTrip final : public Trip {
 public:
  NestedTrip(const Dispatcher& outer, const Dispatcher& inner, Overlapped overlapped, const DispatchCall& call)
      : inner_dispatcher_(inner),
        overlaps_inner_(overlapped == Overlapped::kInner),
        call_(call),
        outer_(outer.dispatch(call)) {
    if (overlaps_inner_) start_inner();
  }

  Batch receive() override {
    if (!overlaps_inner_) start_inner();
    return inner_->receive();
  }

  void send_back() override {
    inner_->send_back();
    if (!overlaps_inner_) turn_outer();
  }

  void finish() override {
    if (overlaps_inner_) turn_outer();
    outer_->finish();
  }

 private:
  void start_inner() {
    call_.batch = outer_->receive();
    call_.addend = {};
    inner_ = inner_dispatcher_.dispatch(call_);
  }

  void turn_outer() {
    inner_->finish();
    outer_->send_back();
  }

  const Dispatcher& inner_dispatcher_;
  const bool overlaps_inner_;
  DispatchCall call_;
  std::unique_ptr<Trip> outer_;
  std::unique_ptr<Trip> inner_;
};

class Nested final : public Dispatcher {
 public:
  Nested(DispatcherPtr outer, DispatcherPtr inner, Overlapped overlapped)
      : outer_(std::move(outer)), inner_(std::move(inner)), overlapped_(overlapped) {}

  std::unique_ptr<Trip> dispatch(const DispatchCall& call) const override {
    return std::make_unique<NestedTrip>(*outer_, *inner_, overlapped_, call);
  }

  DispatchNeeds needs(std::int64_t tokens) const override {
    const DispatchNeeds outer = outer_->needs(tokens);
    DispatchNeeds both = inner_->needs(outer.rows);
    both.workspace_bytes += outer.workspace_bytes;
    return both;
  }

  // The inner dispatcher's capacity was sized for all that the outer one can deliver, so the outer one's limit binds.
  std::int64_t most_tokens(bool captured) const override {
    return inner_->most_tokens(captured) == 0 ? 0 : outer_->most_tokens(captured);
  }
  bool adds_addend() const override { return outer_->adds_addend(); }

 private:
  DispatcherPtr outer_;
  DispatcherPtr inner_;
  Overlapped overlapped_;
};

class Choice final : public Dispatcher {
 public:
  Choice(DispatcherPtr fixed, DispatcherPtr dynamic) : fixed_(std::move(fixed)), dynamic_(std::move(dynamic)) {}

  std::unique_ptr<Trip> dispatch(const DispatchCall& call) const override {
    return (call.over_capacity ? dynamic_ : fixed_)->dispatch(call);
  }

  DispatchNeeds needs(std::int64_t tokens) const override {
    return fixed_->needs(std::min(tokens, fixed_->most_tokens(false)));
  }

  std::int64_t most_tokens(bool captured) const override { return captured ? fixed_->most_tokens(true) : kAnyTokens; }
  bool adds_addend() const override { return true; }

 private:
  DispatcherPtr fixed_;
  DispatcherPtr dynamic_;
};

using FusedFunction = std::function<void(const DispatchCall&)>;

class FusedTrip final : public Trip {
 public:
  FusedTrip(const FusedFunction& run, DispatchCall call) : run_(run), call_(std::move(call)) {}
  Batch receive() override { return {}; }
  void send_back() override { run_(call_); }
  void finish() override {}

 private:
  const FusedFunction& run_;
  DispatchCall call_;
};

class FusedDispatcher final : public Dispatcher {
 public:
  explicit FusedDispatcher(FusedFunction run) : run_(std::move(run)) {}
  std::unique_ptr<Trip> dispatch(const DispatchCall& call) const override {
    return std::make_unique<FusedTrip>(run_, call);
  }

 private:
  FusedFunction run_;
};

}  // namespace

DispatcherPtr nest(DispatcherPtr outer, DispatcherPtr inner, Overlapped overlapped) {
  return std::make_unique<Nested>(std::move(outer), std::move(inner), overlapped);
}

DispatcherPtr make_choice(DispatcherPtr fixed, DispatcherPtr dynamic) {
  return std::make_unique<Choice>(std::move(fixed), std::move(dynamic));
}

DispatcherPtr make_fused(FusedFunction run) { return std::make_unique<FusedDispatcher>(std::move(run)); }

}  // namespace moiety
