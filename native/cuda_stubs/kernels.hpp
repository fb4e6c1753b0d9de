// Which architecture each kernel was built for. A library seldom has code for every card: an 8.9
// card runs what was built for 8.6, and CUB refuses to launch if it is told otherwise.
#pragma once

namespace allocsim::virtual_gpu {

// `wrapper` is what nvcc's code passed to __cudaRegisterFatBinary.
void register_kernel(const void* kernel, const void* wrapper);

// The newest of the kernel's that the card can run, such as 86. With none, it is the card's own.
int architecture_of(const void* kernel);

}  // namespace allocsim::virtual_gpu
