// libcublas and libcudnn. They compute nothing.
#include "virtual/entry_points.hpp"

namespace allocsim::virtual_gpu {

ALLOCSIM_EXPORT int cublasCreate_v2(Handle* handle) {
  Context::get().load_libraries();
  return answer_handle(handle);
}

ALLOCSIM_EXPORT int cublasGetVersion_v2(Handle /*handle*/, int* version) {
  return answer(version, 0);
}

ALLOCSIM_EXPORT int cublasSgemm_v2() { return kSuccess; }

ALLOCSIM_EXPORT std::size_t cudnnGetVersion() { return 0; }
ALLOCSIM_EXPORT int cudnnCreate(Handle* handle) { return answer_handle(handle); }
ALLOCSIM_EXPORT int cudnnCreateTensorDescriptor(Handle* out) { return answer_handle(out); }
ALLOCSIM_EXPORT int cudnnCreateFilterDescriptor(Handle* out) { return answer_handle(out); }
ALLOCSIM_EXPORT int cudnnCreateConvolutionDescriptor(Handle* out) { return answer_handle(out); }
ALLOCSIM_EXPORT int cudnnSetTensor4dDescriptor() { return kSuccess; }
ALLOCSIM_EXPORT int cudnnSetFilter4dDescriptor() { return kSuccess; }
ALLOCSIM_EXPORT int cudnnSetConvolution2dDescriptor() { return kSuccess; }
ALLOCSIM_EXPORT int cudnnConvolutionForward() { return kSuccess; }

}  // namespace allocsim::virtual_gpu
