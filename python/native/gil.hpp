// Giving up and taking the GIL, on threads that may outlive the interpreter.
//
// Once the interpreter is shutting down, CPython before 3.14 ends any other thread that asks for the GIL, by unwinding
// its stack. That would abort the process at the first destructor or noexcept function. Such a thread sleeps here until
// the process ends, as it does in later versions.
#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <utility>

namespace moiety::python {

/// For any step that may ask for the GIL, as running Python code does.
template <class Step>
decltype(auto) outliving_python(Step step) {
  try {
    return step();
  } catch (const abi::__forced_unwind&) {
    while (true) pause();
  }
}

template <class... Arguments>
nanobind::object call_python(nanobind::handle function, Arguments&&... arguments) {
  return outliving_python([&] { return function(std::forward<Arguments>(arguments)...); });
}

class Unlocked {
 public:
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {
    outliving_python([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class Locked {
 public:
  Locked() = default;
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = outliving_python(PyGILState_Ensure);
};

}  // namespace moiety::python
