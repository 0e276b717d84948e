// Where `moiety run` may write.
#pragma once

#include "cli/run.hpp"

namespace moiety::cli {

/// Throws if writing the output would replace the input file, or change the model or an adapter.
void refuse_output_over_input(const RunRequest& request);

}  // namespace moiety::cli
