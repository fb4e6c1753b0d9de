// libnvidia-ml.
#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "cuda_stubs/device.hpp"
#include "cuda_stubs/entry_points.hpp"
#include "cuda_stubs/process_table.hpp"
#include "cuda_stubs/settings.hpp"

namespace allocsim::virtual_gpu {
namespace {

constexpr Handle kFirstCard = 0x300;
constexpr int kNvmlNotSupported = 3;
constexpr int kNvmlInsufficientSize = 7;
constexpr unsigned kNoInstance = ~0U;

int device_of(Handle card) { return static_cast<int>(card - kFirstCard); }

template <class Process>
int list_tenants(Handle card, unsigned* count, Process* processes) {
  const std::vector<ProcessUsage> found = process_table(device_of(card));
  const unsigned capacity = *count;
  *count = static_cast<unsigned>(found.size());
  if (found.size() > capacity) return kNvmlInsufficientSize;
  std::transform(found.begin(), found.end(), processes, [](const ProcessUsage& process) {
    return Process{static_cast<unsigned>(process.pid), process.held};
  });
  return kSuccess;
}

}  // namespace

struct NvmlMemory {
  unsigned version;
  Bytes total, reserved, free, used;
};

struct OlderNvmlMemory {
  Bytes total, free, used;
};

// The start of nvmlGpuFabricInfoV_t.
struct NvmlFabric {
  unsigned version;
  std::array<char, 16> cluster;
  unsigned status, clique;
  std::uint8_t state;
};

struct OlderNvmlProcess {
  unsigned pid;
  Bytes used;
};

struct NvmlProcess {
  unsigned pid;
  Bytes used;
  unsigned gpu_instance = kNoInstance, compute_instance = kNoInstance;
};

ALLOCSIM_ACCEPTS(nvmlInit)
ALLOCSIM_ACCEPTS(nvmlInit_v2)
ALLOCSIM_ACCEPTS(nvmlInitWithFlags)
ALLOCSIM_ACCEPTS(nvmlShutdown)

// The card has no links to others.
ALLOCSIM_EXPORT int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNvmlNotSupported; }
ALLOCSIM_EXPORT int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNvmlNotSupported; }

// PyTorch warns if this fails, as it does before Hopper.
ALLOCSIM_EXPORT int nvmlDeviceGetGpuFabricInfoV(Handle /*card*/, NvmlFabric* fabric) {
  fabric->state = 0;  // It is in no fabric.
  return settings().capability_major >= 9 ? kSuccess : kNvmlNotSupported;
}

ALLOCSIM_EXPORT int nvmlDeviceGetUtilizationRates(Handle /*card*/, std::uint64_t* rates) {
  return answer(rates, 0);
}

ALLOCSIM_EXPORT int nvmlSystemGetCudaDriverVersion_v2(int* version) {
  return answer(version, kCudaVersion);
}

// allocsim/_inject/nvml.py knows this version, so that no reading from here passes for a card's.
ALLOCSIM_EXPORT int nvmlSystemGetDriverVersion(char* version, unsigned capacity) {
  return answer_text(version, capacity, "allocsim-virtual");
}

ALLOCSIM_EXPORT int nvmlDeviceGetCount_v2(unsigned* count) {
  return answer(count, settings().gpus);
}

ALLOCSIM_EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned index, Handle* card) {
  return answer(card, kFirstCard + index);
}

ALLOCSIM_EXPORT int nvmlDeviceGetHandleByPciBusId_v2(const char* id, Handle* card) {
  return answer(card, kFirstCard + static_cast<Handle>(device_at(id)));
}

ALLOCSIM_EXPORT int nvmlDeviceGetIndex(Handle card, unsigned* index) {
  return answer(index, device_of(card));
}

ALLOCSIM_EXPORT int nvmlDeviceGetCudaComputeCapability(Handle /*card*/, int* major, int* minor) {
  answer(major, settings().capability_major);
  return answer(minor, settings().capability_minor);
}

ALLOCSIM_EXPORT int nvmlDeviceGetUUID(Handle card, char* text, unsigned capacity) {
  return answer_text(text, capacity, "GPU-virtual-" + std::to_string(device_of(card)));
}

ALLOCSIM_EXPORT int nvmlDeviceGetName(Handle /*card*/, char* name, unsigned capacity) {
  return answer_text(name, capacity, settings().name);
}

ALLOCSIM_EXPORT int nvmlDeviceGetMemoryInfo_v2(Handle card, NvmlMemory* memory) {
  memory->used = 0;
  for (const ProcessUsage& process : process_table(device_of(card)))
    memory->used += process.held + settings().unlisted;
  memory->reserved = settings().driver_reserve;
  memory->total = settings().total + memory->reserved;
  memory->free = settings().total - std::min(memory->used, settings().total);
  return kSuccess;
}

ALLOCSIM_EXPORT int nvmlDeviceGetMemoryInfo(Handle card, OlderNvmlMemory* memory) {
  NvmlMemory newer{};
  nvmlDeviceGetMemoryInfo_v2(card, &newer);
  return answer(memory, OlderNvmlMemory{newer.total, newer.free, newer.used + newer.reserved});
}

ALLOCSIM_EXPORT int nvmlDeviceGetComputeRunningProcesses_v3(Handle card, unsigned* count,
                                                            NvmlProcess* processes) {
  return list_tenants(card, count, processes);
}

ALLOCSIM_EXPORT int nvmlDeviceGetComputeRunningProcesses(Handle card, unsigned* count,
                                                         OlderNvmlProcess* processes) {
  return list_tenants(card, count, processes);
}

}  // namespace allocsim::virtual_gpu
