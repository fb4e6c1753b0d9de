// A process sees all of the job's GPUs, and may allocate on one of them.
#pragma once

namespace allocsim::virtual_gpu {

inline thread_local int current_device = 0;

// The one that it has allocated on, or until then this thread's current one.
int own_device();

// Makes the current device the process's own, or stops the run if another already is.
void claim_device();

}  // namespace allocsim::virtual_gpu
