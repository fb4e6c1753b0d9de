// Drives PyTorch's own allocator from C++, with nothing of Python in the loop.
#include <c10/cuda/CUDACachingAllocator.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

// `calls` holds pairs of a block and a size, where size 0 frees the block. Returns seconds.
extern "C" double run_calls(const std::int64_t* calls, std::size_t count) {
  auto* allocator = c10::cuda::CUDACachingAllocator::get();
  std::vector<void*> blocks(count);
  const auto start = std::chrono::steady_clock::now();
  for (std::size_t i = 0; i < count; ++i) {
    void*& block = blocks[calls[2 * i]];
    if (const std::int64_t size = calls[(2 * i) + 1]; size > 0) {
      block = allocator->raw_alloc_with_stream(size, nullptr);
    } else {
      allocator->raw_delete(block);
      block = nullptr;
    }
  }
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  for (void* block : blocks) allocator->raw_delete(block);
  return taken.count();
}
