// A fat binary holds a module's image for each architecture that it was built for. A library seldom
// has code for every card: an 8.9 card runs what was built for 8.6.
#pragma once

#include "cuda_stubs/cubin.hpp"

namespace allocsim::virtual_gpu {

// Each takes what a program passes to CUDA as a module: a fat binary, the wrapper that nvcc puts
// round one, a cubin or PTX.

// The newest of the module's that the card can run, such as 86. With none, it is the card's own.
int best_architecture(const void* module);

// Of the image for that architecture.
ModuleNeeds needs_of(const void* module);

}  // namespace allocsim::virtual_gpu
