// The part of an adapter that lies outside the MoE blocks, and that PEFT runs.
#pragma once

#include "formats/peft/stored_adapter.hpp"

namespace moiety::formats {

/// Throws for what can be seen to be wrong with that part without the model's modules. `stored` has a model.
void check_dense(StoredAdapter& stored);

}  // namespace moiety::formats
