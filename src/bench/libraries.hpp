// cuBLAS and its kin are looked up at run time, so that moiety does not depend on them.
#pragma once

#include <dlfcn.h>

#include <memory>
#include <string>

namespace moiety::bench {

inline constexpr int kPlain = 0, kTransposed = 1, kComputeF32 = 68, kDefaultAlgorithm = -1;  // from cublas_api.h

/// Null if there is none.
inline void* open_library(const std::string& name) {
  for (const std::string folder : {"", "/usr/local/cuda/lib64/"}) {
    for (const char* suffix : {".so.13", ".so.12", ".so"}) {
      if (void* library = dlopen((folder + name + suffix).c_str(), RTLD_LAZY | RTLD_LOCAL)) return library;
    }
  }
  return nullptr;
}

/// A missing function reads as a failed call.
template <class... Args>
bool call(void* library, const char* name, Args... args) {
  const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(library, name));
  return function != nullptr && function(args...) == 0;
}

/// One of the library's objects, or null.
template <class... Args>
std::shared_ptr<void> create(void* library, const char* maker, const char* destroyer, Args... args) {
  void* object = nullptr;
  if (library == nullptr || !call(library, maker, &object, args...)) return nullptr;
  return {object, [=](void* done) { call(library, destroyer, done); }};
}

}  // namespace moiety::bench
