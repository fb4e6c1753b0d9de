// libcublas and libcublasLt. The routines that only compute are covered by a rule in
// unsupported_calls.cpp.
#include <cstring>

#include "cuda_stubs/entry_points.hpp"

namespace allocsim::virtual_gpu {
namespace {

constexpr std::size_t kHeuristicResultSize = 96;  // sizeof(cublasLtMatmulHeuristicResult_t)

}  // namespace

ALLOCSIM_EXPORT int cublasCreate_v2(Handle* handle) {
  Context::get().load_libraries();
  return answer_handle(handle);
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

ALLOCSIM_CREATES(cublasLtCreate)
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
