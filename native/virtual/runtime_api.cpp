// libcudart.
#include "virtual/entry_points.hpp"

namespace allocsim::virtual_gpu {

ALLOCSIM_EXPORT int cudaGetDeviceCount(int* count) { return answer(count, 1); }

ALLOCSIM_EXPORT int cudaSetDevice(int device) {
  if (device != 0) return kInvalidDevice;
  Context::get();
  return kSuccess;
}

ALLOCSIM_EXPORT int cudaDeviceSynchronize() { return cuCtxSynchronize(); }
ALLOCSIM_EXPORT int cudaStreamCreateWithFlags(Handle* stream) { return answer_handle(stream); }
ALLOCSIM_EXPORT int cudaMemGetInfo(Bytes* free, Bytes* total) {
  return cuMemGetInfo_v2(free, total);
}

// Unlike the driver API, the runtime takes a size of 0 and a null pointer.
ALLOCSIM_EXPORT int cudaMalloc(Address* address, Bytes size) {
  return size == 0 ? answer(address, 0) : Context::get().malloc(address, size);
}

ALLOCSIM_EXPORT int cudaFree(Address address) {
  Context& context = Context::get();
  return address == 0 ? kSuccess : context.free(address);
}

ALLOCSIM_EXPORT int cudaMallocAsync(Address* address, Bytes size, Handle stream) {
  return Context::get().malloc_async(address, size, stream);
}

ALLOCSIM_EXPORT int cudaFreeAsync(Address address) {
  return address == 0 ? kSuccess : Context::get().free_async(address);
}

ALLOCSIM_EXPORT int cudaDeviceGetDefaultMemPool(Handle* pool, int device) {
  return cuDeviceGetDefaultMemPool(pool, device);
}

ALLOCSIM_EXPORT int cudaMemPoolGetAttribute(Handle pool, int attribute, Bytes* value) {
  return cuMemPoolGetAttribute(pool, attribute, value);
}

ALLOCSIM_EXPORT int cudaMemPoolSetAttribute(Handle pool, int attribute, const Bytes* value) {
  return cuMemPoolSetAttribute(pool, attribute, value);
}

ALLOCSIM_EXPORT int cudaMemPoolTrimTo(Handle pool, Bytes kept) {
  return cuMemPoolTrimTo(pool, kept);
}

}  // namespace allocsim::virtual_gpu
