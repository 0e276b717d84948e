#pragma once

#include <memory>

#include "moiety/backend.hpp"

namespace moiety::cuda {

std::unique_ptr<Runner> make_runner(const Problem& problem);

}  // namespace moiety::cuda
