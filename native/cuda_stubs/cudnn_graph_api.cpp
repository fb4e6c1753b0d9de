// libcudnn's graphs, which serve convolutions and attention. A descriptor carries only the size of
// the workspace that it stands for, and hands that on to each descriptor that is built from it.
#include <algorithm>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

#include "cuda_stubs/cudnn.hpp"
#include "cuda_stubs/entry_points.hpp"
#include "cuda_stubs/workspaces.hpp"

namespace allocsim::virtual_gpu {
namespace {

enum Attribute : std::uint16_t {
  kHeuristicResults = 202,
  kConfigEngine = 300,
  kConfigWorkspace = 303,
  kConfigSharedMemory = 304,
  kPlanWorkspace = 402,
  kForwardFilter = 703,
  kBackwardDataFilter = 709,
  kBackwardFilterFilter = 715,
  kEngineCount = 802,
  kTensorType = 901,
  kTensorExtents = 902,
  kTensorStrides = 903,
  kEngineIndex = 1301,
};
constexpr int kFirstOfConvolutions = 700, kLastOfConvolutions = 717;
constexpr int kDescriptorType = 15;

// As with the real library, a caller that can't allocate the workspace has a slower engine to fall
// back on, which needs none.
constexpr std::int64_t kEngines = 2;

using Numbers = std::vector<Bytes>;

Bytes product(const Numbers& numbers, std::ptrdiff_t from) {
  if (static_cast<std::ptrdiff_t>(numbers.size()) < from) return 0;
  return std::accumulate(numbers.begin() + from, numbers.end(), Bytes{1}, std::multiplies<>());
}

}  // namespace

struct Descriptor {
  int type = 0;
  Numbers extents, strides;
  Bytes workspace = 0;
  bool needs_none = false;
  std::int64_t engine = 0;

  Bytes size() const { return needs_none || engine != 0 ? 0 : workspace; }

  // Tensor cores work on channels-last data, so cuDNN copies the operands that are not. A filter of
  // one pixel makes a plain matrix product, which needs no copy.
  void add_operand(const Descriptor& tensor, bool is_filter) {
    if (tensor.strides.size() < 3) return;
    if (is_filter && product(tensor.extents, 2) == 1) needs_none = true;
    if (tensor.strides[1] != 1) workspace += product(tensor.extents, 0) * element_size(tensor.type);
  }

  void inherit(const Descriptor& part) {
    workspace = std::max(workspace, part.size());
    engine = std::max(engine, part.engine);
  }
};

ALLOCSIM_EXPORT int cudnnBackendCreateDescriptor(int /*kind*/, Descriptor** out) {
  return create(out);
}

ALLOCSIM_EXPORT int cudnnBackendDestroyDescriptor(Descriptor* descriptor) {
  return destroy(descriptor);
}

ALLOCSIM_ACCEPTS(cudnnBackendFinalize)
ALLOCSIM_LAUNCHES(cudnnBackendExecute)

ALLOCSIM_EXPORT int cudnnBackendSetAttribute(Descriptor* self, int name, int type,
                                             std::int64_t count, const void* values) {
  const auto* numbers = static_cast<const Bytes*>(values);
  if (name == kTensorType) self->type = *static_cast<const int*>(values);
  if (name == kTensorExtents) self->extents.assign(numbers, numbers + count);
  if (name == kTensorStrides) self->strides.assign(numbers, numbers + count);
  if (name == kEngineIndex) self->engine = static_cast<std::int64_t>(*numbers);
  for (std::int64_t index = 0; type == kDescriptorType && index < count; ++index) {
    const Descriptor* part = static_cast<const Descriptor* const*>(values)[index];
    if (part == nullptr) continue;
    if (name < kFirstOfConvolutions || name > kLastOfConvolutions) {
      self->inherit(*part);
    } else {
      self->add_operand(*part, name == kForwardFilter || name == kBackwardDataFilter ||
                                   name == kBackwardFilterFilter);
    }
  }
  return kSuccess;
}

ALLOCSIM_EXPORT int cudnnBackendGetAttribute(const Descriptor* self, int name, int /*type*/,
                                             std::int64_t capacity, std::int64_t* count,
                                             void* values) {
  auto* number = static_cast<std::int64_t*>(values);
  auto* const* parts = static_cast<Descriptor* const*>(values);
  std::int64_t found = 1;
  if (name == kHeuristicResults) {
    found = capacity == 0 ? kEngines : std::min(capacity, kEngines);
    for (std::int64_t index = 0; index < std::min(capacity, kEngines); ++index) {
      *parts[index] = *self;
      parts[index]->engine = index;
    }
  } else if (name == kConfigEngine) {
    if (capacity > 0) *parts[0] = *self;
  } else if (name == kPlanWorkspace || name == kConfigWorkspace) {
    answer(number, modelled_workspace(self->size(), true));
  } else if (name == kEngineCount || name == kEngineIndex) {
    answer(number, name == kEngineCount ? kEngines : self->engine);
  } else if (name == kConfigSharedMemory) {
    answer(static_cast<int*>(values), 0);
  } else {
    found = 0;  // No knobs, and no notes on behaviour.
  }
  answer(count, found);
  return kSuccess;
}

}  // namespace allocsim::virtual_gpu
