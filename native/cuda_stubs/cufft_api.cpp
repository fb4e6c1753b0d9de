// libcufft.
#include "cuda_stubs/entry_points.hpp"
#include "cuda_stubs/workspaces.hpp"

namespace allocsim::virtual_gpu {

// Its tables are shared by all plans. CUFFT_ALLOC_FAILED has the number of kNoMemory.
ALLOCSIM_EXPORT int cufftCreate(int* plan) {
  return Context::get().add_once(kCufft) == kSuccess ? answer(plan, 1) : kNoMemory;
}

ALLOCSIM_ACCEPTS(cufftDestroy)
ALLOCSIM_ACCEPTS(cufftSetAutoAllocation)
ALLOCSIM_ACCEPTS(cufftSetStream)
ALLOCSIM_ACCEPTS(cufftSetWorkArea)
ALLOCSIM_LAUNCHES(cufftXtExec)

// A guess: one copy of the signal, as single-precision complex numbers.
ALLOCSIM_EXPORT int cufftXtMakePlanMany(int /*plan*/, int rank, const Bytes* extents,
                                        Handle /*input_extents*/, Bytes /*input_stride*/,
                                        Bytes /*input_distance*/, int /*input_type*/,
                                        Handle /*output_extents*/, Bytes /*output_stride*/,
                                        Bytes /*output_distance*/, int /*output_type*/, Bytes batch,
                                        Bytes* workspace) {
  Bytes size = 8 * batch;
  for (int axis = 0; axis < rank; ++axis) size *= extents[axis];
  return answer(workspace, guessed_workspace(size));
}

}  // namespace allocsim::virtual_gpu
