// The card's properties, by which kernels choose their paths. What a profile lacks follows from the
// compute capability, by the table in NVIDIA's CUDA Programming Guide.
#pragma once

#include <cstdint>
#include <string>

namespace allocsim::virtual_gpu {

inline constexpr int kThreadsPerBlock = 1024;
inline constexpr int kRegistersPerThread = 32;

enum class Runtime : std::uint8_t { Cuda12, Cuda13 };

// The job's GPUs, or fewer if the program has listed fewer in CUDA_VISIBLE_DEVICES.
int listed_devices();
// As many as were listed when CUDA was first asked.
int visible_devices();

std::string bus_id(int device);
int device_at(const char* bus_id);

// Such as 75 for 7.5.
int capability();

// By CUDA's number for it. A feature that isn't listed is one that the card lacks.
int device_attribute(int attribute);

// Fills a cudaDeviceProp, whose layout depends on the runtime.
void describe_device(void* described, Runtime runtime);

int resident_blocks(int threads_per_block);

}  // namespace allocsim::virtual_gpu
