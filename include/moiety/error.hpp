#pragma once

#include <stdexcept>
#include <string>

namespace moiety {

enum class ErrorCode {
  kInvalidArgument = 1,
  kBadFile,      // missing, unreadable, malformed, or made for another model
  kUnsupported,  // valid, but not implemented by this build, back end or device
  kOutOfMemory,
  kDevice,         // the GPU or its driver failed
  kCommunication,  // another rank failed, or did not answer in time
};

/// What every moiety function throws. The message names the file or argument, and the cause. It is one line of
/// printable UTF-8: anything else, which a path or a file may hold, is escaped.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message);
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace moiety
