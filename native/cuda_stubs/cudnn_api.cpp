// libcudnn: all but graphs and recurrent nets.
#include <dlfcn.h>

#include "cuda_stubs/entry_points.hpp"
#include "cuda_stubs/settings.hpp"

namespace allocsim::virtual_gpu {

// PyTorch chooses paths by the version, so it is that of the real library beside it, if any.
ALLOCSIM_EXPORT std::size_t cudnnGetVersion() {
  static const std::size_t version = [] {
    void* library = dlopen("libcudnn.so.9", RTLD_LAZY | RTLD_NOLOAD);
    auto* real = reinterpret_cast<std::size_t (*)()>(
        library != nullptr ? dlsym(library, "cudnnGetVersion") : nullptr);
    return real == nullptr || real == &cudnnGetVersion ? 0 : real();
  }();
  return version;
}

ALLOCSIM_EXPORT void cudnnGetLastErrorString(char* text, std::size_t capacity) {
  answer_text(text, capacity, "");
}
ALLOCSIM_EXPORT int cudnnGetStream(Handle /*handle*/, Handle* stream) { return answer(stream, 0); }

ALLOCSIM_CREATES(cudnnCreate)
ALLOCSIM_ACCEPTS(cudnnDestroy)
ALLOCSIM_ACCEPTS(cudnnSetStream)

ALLOCSIM_ACCEPTS(cudnnSetTensor4dDescriptor)
ALLOCSIM_CREATES(cudnnCreateFilterDescriptor)
ALLOCSIM_ACCEPTS(cudnnSetFilter4dDescriptor)
ALLOCSIM_ACCEPTS(cudnnSetFilterNdDescriptor)
ALLOCSIM_ACCEPTS(cudnnDestroyFilterDescriptor)
ALLOCSIM_CREATES(cudnnCreateConvolutionDescriptor)
ALLOCSIM_ACCEPTS(cudnnSetConvolution2dDescriptor)
ALLOCSIM_ACCEPTS(cudnnDestroyConvolutionDescriptor)
ALLOCSIM_LAUNCHES(cudnnConvolutionForward)

// Batch normalisation needs no space of its own, as in the public traces of real cards.
ALLOCSIM_EXPORT int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    Handle /*handle*/, int /*mode*/, int /*fused*/, Handle /*x*/, Handle /*z*/, Handle /*y*/,
    Handle /*statistics*/, Handle /*activation*/, Bytes* size) {
  return answer(size, 0);
}

ALLOCSIM_EXPORT int cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    Handle /*handle*/, int /*mode*/, int /*fused*/, Handle /*x*/, Handle /*y*/, Handle /*dy*/,
    Handle /*dz*/, Handle /*dx*/, Handle /*statistics*/, Handle /*activation*/, Bytes* size) {
  return answer(size, 0);
}

ALLOCSIM_EXPORT int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(
    Handle /*handle*/, int /*mode*/, int /*fused*/, Handle /*activation*/, Handle /*x*/,
    Bytes* size) {
  return answer(size, 0);
}

ALLOCSIM_LAUNCHES(cudnnBatchNormalizationForwardInference)
ALLOCSIM_LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
ALLOCSIM_LAUNCHES(cudnnBatchNormalizationBackwardEx)

ALLOCSIM_CREATES(cudnnCreateDropoutDescriptor)
ALLOCSIM_ACCEPTS(cudnnSetDropoutDescriptor)
ALLOCSIM_ACCEPTS(cudnnRestoreDropoutDescriptor)
ALLOCSIM_ACCEPTS(cudnnDestroyDropoutDescriptor)

// A guess: one generator's state for each thread that the card can hold.
ALLOCSIM_EXPORT int cudnnDropoutGetStatesSize(Handle /*handle*/, Bytes* size) {
  return answer(size, 48 * settings().multiprocessors * settings().threads_per_multiprocessor);
}

ALLOCSIM_CREATES(cudnnCreateSpatialTransformerDescriptor)
ALLOCSIM_ACCEPTS(cudnnSetSpatialTransformerNdDescriptor)
ALLOCSIM_ACCEPTS(cudnnDestroySpatialTransformerDescriptor)
ALLOCSIM_LAUNCHES(cudnnSpatialTfGridGeneratorForward)
ALLOCSIM_LAUNCHES(cudnnSpatialTfGridGeneratorBackward)
ALLOCSIM_LAUNCHES(cudnnSpatialTfSamplerForward)
ALLOCSIM_LAUNCHES(cudnnSpatialTfSamplerBackward)

}  // namespace allocsim::virtual_gpu
