#include "parallel/dispatch/registry.hpp"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "core/field_checks.hpp"
#include "core/fork.hpp"
#include "core/text.hpp"
#include "parallel/dispatch/dispatchers.hpp"

namespace moiety {
namespace {

constexpr std::array<std::string_view, 5> kBuiltin{"standard", "all_gather", "all_to_all", "low_latency", "auto"};

struct Registered {
  PrepareDispatcher prepare;
  bool same_tokens = false;
};

struct Registry {
  std::mutex mutex;
  std::map<std::string, Registered> dispatchers;
  std::map<std::pair<std::string, std::string>, std::function<void(const DispatchCall&)>> fused;

  template <class Map>
  std::optional<typename Map::mapped_type> find(const Map& map, const typename Map::key_type& key) {
    const std::lock_guard lock(mutex);
    const auto found = map.find(key);
    return found == map.end() ? std::nullopt : std::optional(found->second);
  }
};

// Never destroyed: its functions may belong to an interpreter that ends first.
Registry& registry() {
  return process_wide([] { return Registry(); });
}

void check_name(const std::string& name) {
  std::string known;
  for (const std::string& each : dispatcher_names()) {
    if (each == name) return;
    known += (known.empty() ? "" : ", ") + each;
  }
  fail(ErrorCode::kInvalidArgument, "dispatcher: there is none called '{}'; they are {}", name, known);
}

// `inner` spans the expert group, and is null if that leaves nothing to do. Each rank of a tensor group computes a
// slice for the tokens of all, so these are gathered first.
DispatcherPtr with_tensor_group(const DispatchProblem& problem, DispatcherPtr inner) {
  const ParallelOptions& options = problem.options;
  if (options.tensor_group == nullptr) return inner;
  DispatchProblem slices = problem;
  slices.group = options.tensor_group;
  const bool alone = options.expert_group == nullptr;
  if (!alone) slices.options.payload = Payload::kPlain;  // the expert group quantises, and once is enough
  DispatcherPtr outer =
      takes_same_tokens(options)
          ? make_reduction(slices, {.first = alone ? 0 : options.expert_group->rank() * slices.group->size()})
          : make_row_exchange(slices, Reach::kEveryRank);
  if (inner == nullptr) return outer;
  return nest(std::move(outer), std::move(inner), alone ? Overlapped::kOuter : Overlapped::kInner);
}

int tensor_ranks(const ParallelOptions& options) {
  return options.tensor_group == nullptr ? 1 : options.tensor_group->size();
}

DispatcherPtr make_builtin(const DispatchProblem& problem, std::string_view name) {
  if (name == "auto") {
    DispatchProblem unbounded = problem;
    unbounded.options.capacity = 0;
    return make_choice(make_builtin(problem, "low_latency"), make_builtin(unbounded, "all_to_all"));
  }
  DispatchProblem gathered = problem;
  gathered.options.capacity *= tensor_ranks(problem.options);
  gathered.options.peer_capacity *= tensor_ranks(problem.options);
  DispatcherPtr inner;
  if (problem.group != nullptr) {
    inner = name == "standard" ? make_reduction(problem, {.run = tensor_ranks(problem.options)})
                               : make_row_exchange(gathered, name == "all_gather" ? Reach::kEveryRank : Reach::kOwners);
  }
  if (name == "low_latency") {
    DispatcherPtr slabs = make_slabs(problem, inner != nullptr);
    inner = inner == nullptr ? std::move(slabs) : nest(std::move(inner), std::move(slabs), Overlapped::kOuter);
  }
  return with_tensor_group(problem, std::move(inner));
}

}  // namespace

void register_dispatcher(const std::string& name, PrepareDispatcher prepare, bool same_tokens) {
  if (name.empty() || is_builtin(name))
    fail(ErrorCode::kInvalidArgument, "name: a dispatcher cannot be called '{}'", name);
  if (!prepare) fail(ErrorCode::kInvalidArgument, "prepare: it is empty");
  const std::lock_guard lock(registry().mutex);
  registry().dispatchers[name] = {std::move(prepare), same_tokens};
}

void register_fused_dispatch(const std::string& dispatcher, const std::string& backend,
                             std::function<void(const DispatchCall&)> run) {
  check_name(dispatcher);
  if (!run) fail(ErrorCode::kInvalidArgument, "run: it is empty");
  const std::lock_guard lock(registry().mutex);
  registry().fused[{dispatcher, backend}] = std::move(run);
}

std::vector<std::string> dispatcher_names() {
  std::vector<std::string> names(kBuiltin.begin(), kBuiltin.end());
  const std::lock_guard lock(registry().mutex);
  for (const auto& entry : registry().dispatchers) names.push_back(entry.first);
  return names;
}

bool is_builtin(std::string_view name) { return std::ranges::count(kBuiltin, name) > 0; }

bool takes_same_tokens(const ParallelOptions& options) {
  const std::optional registered = registry().find(registry().dispatchers, options.dispatcher);
  return registered ? registered->same_tokens : options.dispatcher == "standard";
}

int capacity_of(const ParallelOptions& options) {
  const bool needed = options.dispatcher == "low_latency" || options.dispatcher == "auto";
  return options.capacity == 0 && needed ? kDefaultCapacity : options.capacity;
}

bool has_fused_dispatch(const std::string& dispatcher, const std::string& backend) {
  return registry().find(registry().fused, {dispatcher, backend}).has_value();
}

void check_parallel_options(const ParallelOptions& options) {
  const auto require = [](bool holds, const char* message) {
    if (!holds) fail(ErrorCode::kInvalidArgument, "{}", message);
  };
  const std::string& name = options.dispatcher;
  check_name(name);
  check_fields(options);
  const bool standard = name == "standard";
  require(!standard || (options.capacity == 0 && options.payload == Payload::kPlain),
          "capacity and payload: the dispatcher 'standard' sends no tokens, and has neither");
  require(options.peer_capacity == 0 || !is_builtin(name) || (capacity_of(options) > 0 && name != "all_gather"),
          "peer_capacity: it is for 'low_latency', 'auto', and 'all_to_all' with a capacity");
  require(standard || options.reduction == Reduction::kAllReduce, "reduction: it is for the dispatcher 'standard'");
  require(options.reduction != Reduction::kReduceScatter || options.overlap != Overlap::kTwoBatch,
          "overlap: a reduce-scatter cannot run as two batches");
  require(options.placement.empty() || options.expert_group != nullptr, "placement: it needs expert_group");
  require(!options.fully_sharded_adapters || options.tensor_group != nullptr,
          "fully_sharded_adapters: they need tensor_group");
  require(is_builtin(name) || options.expert_group != nullptr, "dispatcher: a registered one needs expert_group");
}

std::unique_ptr<Dispatcher> make_dispatcher(const DispatchProblem& problem, const std::string& backend) {
  const std::string& name = problem.options.dispatcher;
  if (std::optional fused = registry().find(registry().fused, {name, backend}); fused && problem.group != nullptr) {
    return with_tensor_group(problem, make_fused(std::move(*fused)));
  }
  const std::optional registered = registry().find(registry().dispatchers, name);
  if (!registered) return make_builtin(problem, name);
  DispatcherPtr prepared = registered->prepare(problem);
  if (prepared == nullptr) fail(ErrorCode::kUnsupported, "dispatcher: '{}' prepared nothing", name);
  return with_tensor_group(problem, std::move(prepared));
}

}  // namespace moiety
