// Exceptions to status codes and messages, and callbacks' status codes to exceptions.
#pragma once

#include <stdexcept>

#include "core/text.hpp"
#include "moiety/moiety.h"

namespace moiety::c_api {

struct CallbackFailed : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Stores the message of the exception being handled.
moiety_status status_of_exception() noexcept;

template <class Body>
moiety_status guarded(Body body) noexcept {
  try {
    body();
    return MOIETY_OK;
  } catch (...) {
    return status_of_exception();
  }
}

template <class T>
T* required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(ErrorCode::kInvalidArgument, "{}: it is null", name);
  return pointer;
}

}  // namespace moiety::c_api
