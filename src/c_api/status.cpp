#include "c_api/status.hpp"

#include <string>

namespace moiety::c_api {
namespace {

static_assert(MOIETY_INVALID_ARGUMENT == static_cast<int>(ErrorCode::kInvalidArgument));
static_assert(MOIETY_COMMUNICATION_ERROR == static_cast<int>(ErrorCode::kCommunication));

thread_local std::string last_error;

moiety_status remember(moiety_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

}  // namespace

moiety_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return remember(static_cast<moiety_status>(error.code()), error.what());
  } catch (const CallbackFailed& error) {
    return remember(MOIETY_CALLBACK_FAILED, error.what());
  } catch (const std::bad_alloc&) {
    return remember(MOIETY_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return remember(MOIETY_INTERNAL_ERROR, error.what());
  } catch (...) {
    return remember(MOIETY_INTERNAL_ERROR, "an exception of an unknown type");
  }
}

}  // namespace moiety::c_api

const char* moiety_last_error() { return moiety::c_api::last_error.c_str(); }
const char* moiety_version() { return MOIETY_VERSION; }
