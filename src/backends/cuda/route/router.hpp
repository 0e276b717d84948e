#pragma once

#include <memory>

#include "core/builtin.hpp"

namespace moiety::cuda {

/// A short batch takes two launches: the logits, then the selection. Both let the next kernel start early.
std::unique_ptr<Router> make_router(const RouterProblem& problem);

}  // namespace moiety::cuda
