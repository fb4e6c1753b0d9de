// libcublas and libcublasLt. The routines that only compute are covered by a rule in
// unsupported_calls.cpp.
#include <cstring>

#include "cuda_stubs/entry_points.hpp"

namespace allocsim::virtual_gpu {
namespace {

constexpr int kAllocationFailed = 3;
constexpr std::size_t kHeuristicResultSize = 96;  // sizeof(cublasLtMatmulHeuristicResult_t)

int validated(int* info) {
  answer(info, 0);
  return launch();
}

}  // namespace

int cublasCreate_v2(Handle* handle) {
  Context& context = Context::get();
  const bool has_room =
      context.load_eagerly(kEagerCublas) == kSuccess && context.add(kCublas) == kSuccess;
  return has_room ? answer_handle(handle) : kAllocationFailed;
}

int cublasDestroy_v2(Handle handle) {
  Context::owning(handle).release(kCublas);
  return kSuccess;
}

ALLOCSIM_EXPORT int cublasGetVersion_v2(Handle /*handle*/, int* version) {
  return answer(version, 0);
}
ALLOCSIM_EXPORT int cublasGetMathMode(Handle /*handle*/, int* mode) { return answer(mode, 0); }
ALLOCSIM_EXPORT int cublasGetPointerMode_v2(Handle /*handle*/, int* mode) {
  return answer(mode, 0);
}

ALLOCSIM_ACCEPTS(cublasSetMathMode)
ALLOCSIM_ACCEPTS(cublasSetPointerMode_v2)
ALLOCSIM_ACCEPTS(cublasSetSmCountTarget)
ALLOCSIM_ACCEPTS(cublasSetStream_v2)
ALLOCSIM_ACCEPTS(cublasSetWorkspace_v2)
ALLOCSIM_LAUNCHES(cublasSgemm_v2)

// These tell the host whether their arguments were valid.
#define ALLOCSIM_BATCHED(type)                                                                     \
  ALLOCSIM_EXPORT int cublas##type##geqrfBatched(Handle, int, int, Address, int, Address,          \
                                                 int* info) {                                      \
    return validated(info);                                                                        \
  }                                                                                                \
  ALLOCSIM_EXPORT int cublas##type##getrsBatched(Handle, int, int, int, Address, int, Address,     \
                                                 Address, int, int* info) {                        \
    return validated(info);                                                                        \
  }                                                                                                \
  ALLOCSIM_EXPORT int cublas##type##gelsBatched(Handle, int, int, int, int, Address, int, Address, \
                                                int, int* info) {                                  \
    return validated(info);                                                                        \
  }
ALLOCSIM_BATCHED(S)
ALLOCSIM_BATCHED(D)
ALLOCSIM_BATCHED(C)
ALLOCSIM_BATCHED(Z)

// This handle has no workspace of its own.
ALLOCSIM_EXPORT int cublasLtCreate(Handle* handle) {
  return Context::get().load_eagerly(kEagerCublas) == kSuccess ? answer_handle(handle)
                                                               : kAllocationFailed;
}

ALLOCSIM_ACCEPTS(cublasLtDestroy)
ALLOCSIM_CREATES(cublasLtMatmulDescCreate)
ALLOCSIM_ACCEPTS(cublasLtMatmulDescSetAttribute)
ALLOCSIM_ACCEPTS(cublasLtMatmulDescDestroy)
ALLOCSIM_CREATES(cublasLtMatmulPreferenceCreate)
ALLOCSIM_ACCEPTS(cublasLtMatmulPreferenceSetAttribute)
ALLOCSIM_ACCEPTS(cublasLtMatmulPreferenceDestroy)
ALLOCSIM_CREATES(cublasLtMatrixLayoutCreate)
ALLOCSIM_ACCEPTS(cublasLtMatrixLayoutSetAttribute)
ALLOCSIM_ACCEPTS(cublasLtMatrixLayoutDestroy)
ALLOCSIM_LAUNCHES(cublasLtMatmul)

// Offers one algorithm, whose zeroed fields say that it works and needs no workspace.
ALLOCSIM_EXPORT int cublasLtMatmulAlgoGetHeuristic(Handle /*handle*/, Handle /*product*/,
                                                   Handle /*a*/, Handle /*b*/, Handle /*c*/,
                                                   Handle /*d*/, Handle /*preference*/,
                                                   int /*wanted*/, void* results, int* count) {
  std::memset(results, 0, kHeuristicResultSize);
  return answer(count, 1);
}

}  // namespace allocsim::virtual_gpu
