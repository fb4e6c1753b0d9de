#include "cuda_stubs/host_memory.hpp"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <mutex>
#include <unordered_map>

#include "cuda_stubs/entry_points.hpp"

namespace allocsim::virtual_gpu {
namespace {

constexpr std::size_t kSmallestCounted = std::size_t{1} << 20;
// The C library would map so much anew too, but Linux refuses its mapping beyond the host's size.
constexpr std::size_t kSmallestMapped = std::size_t{32} << 20;

struct Blocks {
  std::mutex mutex;
  std::unordered_map<void*, std::size_t> sizes;
  Bytes live = 0, peak = 0;
};

Blocks& blocks() {
  static auto* const the = [] {
    const auto unlock = [] { blocks().mutex.unlock(); };
    pthread_atfork([] { blocks().mutex.lock(); }, unlock, unlock);
    return new Blocks;
  }();
  return *the;
}

}  // namespace

int allocate_on_host(void** pointer, std::size_t alignment, std::size_t size) {
  if (size >= kSmallestMapped) {
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return ENOMEM;
    *pointer = mapped;
  } else if (const int error = posix_memalign(pointer, alignment, size); error != 0) {
    return error;
  }
  if (size < kSmallestCounted) return 0;
  const std::scoped_lock lock(blocks().mutex);
  blocks().sizes[*pointer] = size;
  blocks().peak = std::max(blocks().peak, blocks().live += size);
  return 0;
}

void free_on_host(void* pointer) {
  std::unique_lock lock(blocks().mutex);
  const auto found = blocks().sizes.extract(pointer);
  const std::size_t size = found ? found.mapped() : 0;
  blocks().live -= size;
  lock.unlock();
  if (size >= kSmallestMapped) {
    munmap(pointer, size);
  } else {
    std::free(pointer);
  }
}

// For allocsim/_inject/virtual.
ALLOCSIM_EXPORT Bytes allocsim_host_peak() {
  const std::scoped_lock lock(blocks().mutex);
  return blocks().peak;
}

}  // namespace allocsim::virtual_gpu
