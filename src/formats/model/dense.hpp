// The rest of a checkpoint, for the Python package to build a whole model around moiety's layers.
#pragma once

#include "formats/model/stored_model.hpp"

namespace moiety::formats {

/// As `detail::Checkpoint::read_dense`.
detail::DenseWeights read_dense_weights(StoredModel& stored, DType dtype, int threads);

}  // namespace moiety::formats
