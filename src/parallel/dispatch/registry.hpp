// From a dispatcher's name and options to the dispatcher.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "moiety/dispatcher.hpp"

namespace moiety {

/// Throws for an unknown name, and for options that the dispatcher would ignore.
void check_parallel_options(const ParallelOptions& options);
bool is_builtin(std::string_view dispatcher);
bool takes_same_tokens(const ParallelOptions& options);
/// `options.capacity`, or its default for this dispatcher.
int capacity_of(const ParallelOptions& options);
bool has_fused_dispatch(const std::string& dispatcher, const std::string& backend);

/// Over both groups. `problem.group` is the expert group, which may be null.
std::unique_ptr<Dispatcher> make_dispatcher(const DispatchProblem& problem, const std::string& backend);

}  // namespace moiety
