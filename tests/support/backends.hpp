// Tests that run on each back end. Their names end in the back end's, so --gtest_filter='*cuda*' selects the GPU's.
#pragma once

#include <gtest/gtest.h>

#include <string>

#include "moiety/error.hpp"
#include "support/compare.hpp"
#include "support/problems.hpp"
#include "support/rig.hpp"

namespace moiety::test {

class BackendTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (is_gpu(backend()) && !has_gpu()) GTEST_SKIP() << "no GPU that this build can use";
  }
  static const std::string& backend() { return GetParam(); }
  static Device device() { return device_of(backend()); }

  Tensors tensors;
};

/// Whether `action` throws an Error whose message holds `part`.
template <class Action>
testing::AssertionResult throws(const std::string& part, Action action, ErrorCode code = ErrorCode::kInvalidArgument) {
  try {
    action();
  } catch (const Error& error) {
    if (error.code() == code && std::string(error.what()).find(part) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "it threw code " << static_cast<int>(error.code()) << ": " << error.what();
  }
  return testing::AssertionFailure() << "it did not throw";
}

}  // namespace moiety::test

#define MOIETY_ON_BACKENDS(Suite, ...)                            \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values(__VA_ARGS__), \
                           [](const auto& info) { return name_in_tests(info.param); })
#define MOIETY_ON_EVERY_BACKEND(Suite) MOIETY_ON_BACKENDS(Suite, "reference", "cpu", "cuda", "cuda-sm80")
/// For tests that compare with the reference.
#define MOIETY_ON_FAST_BACKENDS(Suite) MOIETY_ON_BACKENDS(Suite, "cpu", "cuda", "cuda-sm80")
