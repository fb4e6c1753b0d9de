#include "cuda_stubs/workspaces.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

#include "cuda_stubs/entry_points.hpp"

namespace allocsim::virtual_gpu {
namespace {

struct Noted {
  std::mutex mutex;
  std::vector<Bytes> sizes, optional_sizes;
};

Noted& noted() {
  static auto* const the = new Noted;
  return *the;
}

}  // namespace

Bytes modelled_workspace(Bytes size, bool is_optional, Bytes unit) {
  if (size == 0) return 0;
  size = (size / 512 * 512) + 512 - (3 * unit);
  const std::scoped_lock lock(noted().mutex);
  auto& sizes = is_optional ? noted().optional_sizes : noted().sizes;
  if (std::find(sizes.begin(), sizes.end(), size) == sizes.end()) sizes.push_back(size);
  return size;
}

// Lists the workspaces' sizes for allocsim/_inject/virtual. It gives 0 after the last.
ALLOCSIM_EXPORT Bytes allocsim_workspace(bool is_optional, std::size_t index) {
  const std::scoped_lock lock(noted().mutex);
  const auto& sizes = is_optional ? noted().optional_sizes : noted().sizes;
  return index < sizes.size() ? sizes[index] : 0;
}

}  // namespace allocsim::virtual_gpu
