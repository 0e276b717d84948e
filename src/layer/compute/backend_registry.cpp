#include "layer/compute/backend_registry.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

#include "backends/backends.hpp"
#include "core/fork.hpp"
#include "core/text.hpp"

namespace moiety {
namespace {

constexpr std::string_view kAuto = "auto";

BackendChoice choice_of(const BuiltinBackend& backend) {
  return {backend.name(), std::shared_ptr<const Backend>(std::shared_ptr<void>(), &backend), &backend};
}

// Every back end, in the order that "auto" tries them. Registered ones have no `builtin` until a device is known.
class Registry {
 public:
  static Registry& instance() {
    // Never destroyed: at exit, a back end's library or interpreter may already be gone.
    return process_wide([] { return Registry(); });
  }

  std::vector<BackendChoice> entries() const {
    const std::lock_guard lock(mutex_);
    return entries_;
  }

  void add(BackendChoice entry) {
    const std::lock_guard lock(mutex_);
    const auto known = std::ranges::find(entries_, entry.name, &BackendChoice::name);
    if (entry.name.empty() || entry.name == kAuto || (known != entries_.end() && !known->registered())) {
      fail(ErrorCode::kInvalidArgument, "register_backend: the name '{}' is reserved", entry.name);
    }
    if (known == entries_.end()) {
      entries_.push_back(std::move(entry));
    } else {
      std::swap(*known, entry);
    }
  }

 private:
  mutable BriefMutex mutex_;
  std::vector<BackendChoice> entries_{choice_of(cuda_backend()), choice_of(portable_cuda_backend()),
                                      choice_of(cpu_backend()), choice_of(reference_backend())};
};

std::optional<std::string> why_not(const BackendChoice& entry, const Problem& problem) {
  if (auto reason = entry.backend->why_not(entry.registered() ? with_adapters_as_hooks(problem) : problem))
    return reason;
  if (entry.backend->reads_quantized_weights()) return std::nullopt;
  for (const ExpertWeights* weights : {&problem.routed, &problem.shared}) {
    for (const Projection* projection : {&weights->gate, &weights->up, &weights->down}) {
      if (projection->quantized()) return text("it cannot read {} weights", name_of(projection->quantization.format));
    }
  }
  return std::nullopt;
}

}  // namespace

void register_backend(std::shared_ptr<const Backend> backend) {
  if (backend == nullptr) fail(ErrorCode::kInvalidArgument, "register_backend: the back end is null");
  Registry::instance().add({backend->name(), std::move(backend)});
}

std::vector<std::string> backend_names() {
  std::vector<std::string> names;
  for (const BackendChoice& entry : Registry::instance().entries()) names.push_back(entry.name);
  return names;
}

void check_backend_name(const std::string& name) {
  if (name == kAuto) return;
  std::string known(kAuto);
  for (const std::string& candidate : backend_names()) {
    if (candidate == name) return;
    known += ", " + candidate;
  }
  fail(ErrorCode::kInvalidArgument, "backend: there is no back end '{}'; choose from {}", name, known);
}

BackendChoice choose_backend(const std::string& name, const Problem& problem) {
  check_backend_name(name);
  std::string reasons;
  for (BackendChoice& entry : Registry::instance().entries()) {
    const bool only_by_name = entry.builtin == &reference_backend() || entry.builtin == &portable_cuda_backend();
    if (name == kAuto ? only_by_name : entry.name != name) continue;
    const std::optional<std::string> reason = why_not(entry, problem);
    if (!reason) {
      if (entry.registered())
        entry.builtin = problem.device.kind == DeviceKind::kCuda ? &cuda_backend() : &cpu_backend();
      return entry;
    }
    if (name != kAuto) fail(ErrorCode::kUnsupported, "the back end '{}' cannot run this layer: {}", name, *reason);
    reasons += text("{}{}: {}", reasons.empty() ? "" : "; ", entry.name, *reason);
  }
  fail(ErrorCode::kUnsupported, "no back end can run this layer ({})", reasons);
}

Device default_device_for(const std::string& name) {
  if (name == cpu_backend().name() || name == reference_backend().name()) return {};
  const Device best = Device::best();
  // Asking for a GPU that is not there gives the reason.
  const bool names_gpu = name == cuda_backend().name() || name == portable_cuda_backend().name();
  return names_gpu ? Device{DeviceKind::kCuda, best.index} : best;
}

Problem with_adapters_as_hooks(Problem problem) {
  problem.hooked = problem.hooked || problem.max_adapters > 0;
  problem.max_adapters = 0;
  problem.max_rank = 0;
  return problem;
}

}  // namespace moiety
