#include "cuda_stubs/kernels.hpp"

#include <algorithm>
#include <cstdint>
#include <mutex>
#include <unordered_map>

#include "cuda_stubs/device.hpp"

namespace allocsim::virtual_gpu {
namespace {

// A fat binary is a header, and then an image for each architecture. NVIDIA publishes only the
// wrapper, so the tests compare what is read here with the list that torch itself gives.
struct Header {
  std::uint32_t magic;
  std::uint16_t version, header_size;
  std::uint64_t size;
};

struct Wrapper {
  std::uint32_t magic, version;
  const Header* binary;
};

struct Image {
  std::uint16_t kind, version;
  std::uint32_t header_size;
  std::uint64_t size, compressed_size;
  std::uint32_t code_version, architecture;
};

constexpr std::uint32_t kWrapperMagic = 0x466243b1, kHeaderMagic = 0xba55ed50;
constexpr std::uint16_t kPtx = 1;

struct Kernels {
  std::mutex mutex;
  std::unordered_map<const void*, const Wrapper*> wrappers;
};

Kernels& kernels() {
  // Never destroyed: libraries still call CUDA while the process exits.
  static auto* const the = new Kernels;
  return *the;
}

// Machine code runs on later cards of its own major version, and PTX on any later card.
int best_architecture(const Wrapper* outer) {
  if (outer->magic != kWrapperMagic || outer->binary->magic != kHeaderMagic) return capability();
  const char* images = reinterpret_cast<const char*>(outer->binary) + outer->binary->header_size;
  int best = 0;
  for (std::uint64_t offset = 0; offset + sizeof(Image) <= outer->binary->size;) {
    const auto* image = reinterpret_cast<const Image*>(images + offset);
    const auto built = static_cast<int>(image->architecture);
    if (built <= capability() && (image->kind == kPtx || built / 10 == capability() / 10)) {
      best = std::max(best, built);
    }
    offset += std::max<std::uint64_t>(image->header_size, sizeof(Image)) + image->size;
  }
  return best == 0 ? capability() : best;
}

}  // namespace

void register_kernel(const void* kernel, const void* wrapper) {
  const std::scoped_lock lock(kernels().mutex);
  kernels().wrappers[kernel] = static_cast<const Wrapper*>(wrapper);
}

int architecture_of(const void* kernel) {
  const std::scoped_lock lock(kernels().mutex);
  const auto found = kernels().wrappers.find(kernel);
  return found == kernels().wrappers.end() ? capability() : best_architecture(found->second);
}

}  // namespace allocsim::virtual_gpu
