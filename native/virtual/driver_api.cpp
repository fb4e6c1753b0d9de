// libcuda.
#include <dlfcn.h>

#include <cstdint>
#include <string>

#include "virtual/entry_points.hpp"
#include "virtual/settings.hpp"

namespace allocsim::virtual_gpu {
namespace {

constexpr Handle kPrimaryContext = 0x100;
constexpr Handle kDefaultMemPool = 0x200;

enum DeviceAttribute : std::uint8_t {
  kMultiprocessors = 16,
  kIntegrated = 18,
  kThreadsPerMultiprocessor = 39,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kHasVirtualMemory = 102,
  kHasMemoryPools = 115,
};

enum PoolAttribute : std::uint8_t { kReleaseThreshold = 4, kReservedNow = 5, kUsedNow = 7 };

void* own_symbol(const std::string& name) {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&own_symbol), &self);
  return dlsym(dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD), name.c_str());
}

int check(int device) { return device == 0 ? kSuccess : kInvalidDevice; }

}  // namespace

// Callers ask by the name without its version. Each entry point has one version here.
ALLOCSIM_EXPORT int cuGetProcAddress_v2(const char* name, void** function, int /*version*/,
                                        std::uint64_t /*flags*/, int* not_found) {
  *function = own_symbol(name);
  if (*function == nullptr) *function = own_symbol(std::string(name) + "_v2");
  if (not_found != nullptr) *not_found = *function == nullptr ? 1 : 0;
  return kSuccess;
}

// The statically linked runtime needs the driver's private tables, and gives up without them.
ALLOCSIM_EXPORT int cuGetExportTable() { return kNotSupported; }

ALLOCSIM_EXPORT int cuInit() { return kSuccess; }
ALLOCSIM_EXPORT int cuDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
ALLOCSIM_EXPORT int cuDeviceGetCount(int* count) { return answer(count, 1); }

ALLOCSIM_EXPORT int cuDeviceGet(int* device, int ordinal) {
  *device = 0;
  return check(ordinal);
}

ALLOCSIM_EXPORT int cuDeviceGetName(char* name, unsigned capacity) {
  return answer_text(name, capacity, settings().name);
}

ALLOCSIM_EXPORT int cuDeviceGetPCIBusId(char* id, unsigned capacity) {
  return answer_text(id, capacity, kPciBusId);
}

ALLOCSIM_EXPORT int cuDeviceTotalMem_v2(Bytes* total) { return answer(total, settings().total); }

ALLOCSIM_EXPORT int cuDeviceGetAttribute(int* value, int attribute) {
  switch (attribute) {
    case kMultiprocessors: return answer(value, settings().multiprocessors);
    case kThreadsPerMultiprocessor: return answer(value, settings().threads_per_multiprocessor);
    case kCapabilityMajor: return answer(value, settings().capability_major);
    case kCapabilityMinor: return answer(value, settings().capability_minor);
    case kIntegrated: return answer(value, 0);
    case kHasVirtualMemory:
    case kHasMemoryPools: return answer(value, 1);
    default: return kNotSupported;
  }
}

ALLOCSIM_EXPORT int cuDevicePrimaryCtxRetain(Handle* context, int device) {
  Context::get();
  *context = kPrimaryContext;
  return check(device);
}

ALLOCSIM_EXPORT int cuCtxSetCurrent() { return kSuccess; }

int cuCtxSynchronize() {
  Context::get().synchronize();
  return kSuccess;
}

ALLOCSIM_EXPORT int cuStreamCreate(Handle* stream) { return answer_handle(stream); }

int cuMemGetInfo_v2(Bytes* free, Bytes* total) {
  *total = settings().total;
  return answer(free, Context::get().free_memory());
}

ALLOCSIM_EXPORT int cuMemAlloc_v2(Address* address, Bytes size) {
  return Context::get().malloc(address, size);
}

ALLOCSIM_EXPORT int cuMemFree_v2(Address address) { return Context::get().free(address); }

ALLOCSIM_EXPORT int cuMemGetAllocationGranularity(Bytes* granularity) {
  return answer(granularity, settings().rules.page);
}

ALLOCSIM_EXPORT int cuMemAddressReserve(Address* address, Bytes size) {
  return Context::get().reserve(address, size);
}

ALLOCSIM_EXPORT int cuMemAddressFree(Address address, Bytes size) {
  return Context::get().unreserve(address, size);
}

ALLOCSIM_EXPORT int cuMemCreate(Handle* pages, Bytes size) {
  return Context::get().create_pages(pages, size);
}

ALLOCSIM_EXPORT int cuMemRelease(Handle pages) { return Context::get().release_pages(pages); }

// Pages are charged when they are created, and no address is ever touched.
ALLOCSIM_EXPORT int cuMemMap() { return kSuccess; }
ALLOCSIM_EXPORT int cuMemUnmap() { return kSuccess; }

int cuDeviceGetDefaultMemPool(Handle* pool, int device) {
  *pool = kDefaultMemPool;
  return check(device);
}

ALLOCSIM_EXPORT int cuMemAllocAsync(Address* address, Bytes size, Handle stream) {
  return Context::get().malloc_async(address, size, stream);
}

ALLOCSIM_EXPORT int cuMemFreeAsync(Address address) { return Context::get().free_async(address); }

int cuMemPoolTrimTo(Handle /*pool*/, Bytes kept) {
  Context::get().trim_pool(kept);
  return kSuccess;
}

int cuMemPoolSetAttribute(Handle /*pool*/, int attribute, const Bytes* value) {
  if (attribute != kReleaseThreshold) return kNotSupported;
  Context::get().set_release_threshold(*value);
  return kSuccess;
}

int cuMemPoolGetAttribute(Handle /*pool*/, int attribute, Bytes* value) {
  const Usage usage = Context::get().pool_usage();
  if (attribute == kReservedNow) return answer(value, usage.reserved);
  if (attribute == kUsedNow) return answer(value, usage.requested);
  return kNotSupported;
}

}  // namespace allocsim::virtual_gpu
