// The host's memory for PyTorch's tensors. It is counted, and is given without being committed, so
// a job may offload more than this machine has.
#pragma once

#include <cstddef>

namespace allocsim::virtual_gpu {

// These two stand in for posix_memalign and free.
int allocate_on_host(void** pointer, std::size_t alignment, std::size_t size);
void free_on_host(void* pointer);

}  // namespace allocsim::virtual_gpu
