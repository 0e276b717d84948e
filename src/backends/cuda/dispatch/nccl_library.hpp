// The few functions of NCCL 2 that we call, looked up at run time.
#pragma once

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <climits>
#include <cstddef>

#include "core/text.hpp"
#include "moiety/communicator.hpp"

namespace moiety::cuda {

struct Nccl {
  using Comm = struct OpaqueComm*;
  using Result = int;
  enum { kSuccess = 0, kInProgress = 7 };
  enum { kUint8 = 1, kFloat16 = 6, kFloat32 = 7, kBfloat16 = 9 };
  enum { kSum = 0 };

  /// ncclConfig_t as version 2.17 has it. Later versions read so many bytes, and give their other fields defaults.
  struct Config {
    static constexpr int kUnset = INT_MIN;
    std::size_t size = sizeof(Config);
    unsigned magic = 0xCAFEBEEF;
    unsigned version = 21700;
    int blocking = kUnset;
    int cluster_size = kUnset;
    int fewest_blocks = kUnset;
    int most_blocks = kUnset;
    const char* network = nullptr;
  };

  Result (*get_unique_id)(NcclId*);
  Result (*init_rank)(Comm*, int size, NcclId id, int rank, Config*);
  Result (*destroy)(Comm);
  Result (*abort)(Comm);
  Result (*async_error)(Comm, Result*);
  Result (*group_start)();
  Result (*group_end)();
  Result (*send)(const void*, std::size_t count, int type, int peer, Comm, cudaStream_t);
  Result (*receive)(void*, std::size_t count, int type, int peer, Comm, cudaStream_t);
  Result (*all_reduce)(const void* from, void* to, std::size_t count, int type, int operation, Comm, cudaStream_t);
  const char* (*error_string)(Result);

  static const Nccl& library() {
    static const Nccl loaded;
    return loaded;
  }

  /// A non-blocking communicator answers kInProgress while a thread of NCCL's own carries the call out.
  static bool failed(Result result) { return result != kSuccess && result != kInProgress; }
  /// `what` completes "NCCL cannot ...".
  void check(Result result, const char* what) const {
    if (failed(result)) fail(ErrorCode::kCommunication, "NCCL cannot {}: {}", what, error_string(result));
  }

 private:
  Nccl() {
    void* handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
    if (handle == nullptr) fail(ErrorCode::kUnsupported, "NCCL cannot be loaded: {}", dlerror());
    const auto find = [&]<class Function>(Function*& function, const char* name) {
      function = reinterpret_cast<Function*>(dlsym(handle, name));
      if (function == nullptr) fail(ErrorCode::kUnsupported, "libnccl.so.2 is too old: it has no {}", name);
    };
    find(get_unique_id, "ncclGetUniqueId");
    find(init_rank, "ncclCommInitRankConfig");
    find(destroy, "ncclCommDestroy");
    find(abort, "ncclCommAbort");
    find(async_error, "ncclCommGetAsyncError");
    find(group_start, "ncclGroupStart");
    find(group_end, "ncclGroupEnd");
    find(send, "ncclSend");
    find(receive, "ncclRecv");
    find(all_reduce, "ncclAllReduce");
    find(error_string, "ncclGetErrorString");
  }
};

}  // namespace moiety::cuda
