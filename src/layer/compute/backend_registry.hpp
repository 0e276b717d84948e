#pragma once

#include <memory>
#include <string>

#include "core/builtin.hpp"

namespace moiety {

struct BackendChoice {
  std::string name;
  std::shared_ptr<const Backend> backend;
  /// Does what a registered back end cannot: routing, and adapters as hooks. It is the chosen back end if that is built
  /// in, or else the device's default.
  const BuiltinBackend* builtin = nullptr;

  bool registered() const { return backend.get() != builtin; }
};

/// `name` is "auto" or a back end's. Throws, with the reasons, if that gives none that can run the problem.
BackendChoice choose_backend(const std::string& name, const Problem& problem);
/// Throws if `name` is neither.
void check_backend_name(const std::string& name);
/// Where weights go when the caller names this back end and no device.
Device default_device_for(const std::string& name);

/// The problem as a back end sees it when adapters reach it as hooks.
Problem with_adapters_as_hooks(Problem problem);

}  // namespace moiety
