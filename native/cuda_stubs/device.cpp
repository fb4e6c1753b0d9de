#include "cuda_stubs/device.hpp"

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <string_view>
#include <vector>

#include "cuda_stubs/settings.hpp"

namespace allocsim::virtual_gpu {
namespace {

constexpr int kKibibyte = 1024;
constexpr std::size_t kNameSize = 256, kTotalMemoryOffset = 288;
constexpr std::array<std::size_t, 2> kPropertiesSize = {1032, 1008};

struct Property {
  int attribute;
  int value;
  // In cudaDeviceProp, for each runtime, or 0. A size_t field gets its low half from this.
  std::array<std::size_t, 2> offsets{};
};

int shared_kibibytes() {
  if (capability() >= 120 || capability() == 86 || capability() == 89) return 100;
  if (capability() >= 90) return 228;
  if (capability() >= 80) return 164;
  return capability() == 75 || capability() == 60 ? 64 : 96;
}

int blocks_per_multiprocessor() {
  if (capability() == 75 || capability() == 86 || capability() == 87) return 16;
  return capability() == 89 || capability() >= 120 ? 24 : 32;
}

std::vector<Property> properties() {
  const Settings& card = settings();
  const int shared = shared_kibibytes() * kKibibyte;
  const int kept_per_block = capability() >= 80 ? kKibibyte : 0;
  const int most = std::numeric_limits<int>::max();
  return {
      {1, kThreadsPerBlock, {320, 320}},
      {2, kThreadsPerBlock, {324, 324}},  // A block's three extents.
      {3, kThreadsPerBlock, {328, 328}},
      {4, 64, {332, 332}},
      {5, most, {336, 336}},  // A grid's.
      {6, 65535, {340, 340}},
      {7, 65535, {344, 344}},
      {8, 48 * kKibibyte, {296, 296}},  // Shared memory for a block.
      {9, 64 * kKibibyte, {352, 352}},  // Constant memory.
      {10, 32, {308, 308}},             // Threads in a warp.
      {11, most, {312, 312}},           // The widest pitch.
      {12, 65536, {304, 304}},          // Registers for a block.
      {13, card.clock_mhz * 1000, {348, 0}},
      {36, card.memory_clock_mhz * 1000, {608, 0}},
      {37, card.memory_bus_bits, {612, 592}},
      {38, card.l2_cache, {616, 596}},
      {14, 512, {368, 368}},  // The alignment of textures.
      {16, card.multiprocessors, {388, 384}},
      {19, 1, {400, 392}},  // It can map host memory.
      {31, 1, {576, 560}},  // It runs kernels at once.
      {33, 1, {584, 568}},  // Its PCI bus.
      {39, card.threads_per_multiprocessor, {624, 604}},
      {41, 1, {604, 588}},  // Unified addressing.
      {75, card.capability_major, {360, 360}},
      {76, card.capability_minor, {364, 364}},
      {78, 1, {628, 608}},  // Stream priorities.
      {81, shared, {640, 624}},
      {82, 65536, {648, 632}},  // Registers for a multiprocessor.
      {95, 1, {688, 668}},      // Cooperative launches.
      {97, capability() < 70 ? 48 * kKibibyte : shared - kept_per_block, {696, 672}},
      {102, 1},  // Virtual memory management.
      {106, blocks_per_multiprocessor(), {712, 688}},
      {111, kept_per_block, {720, 696}},
      {115, 1, {744, 720}},                           // Memory pools.
      {120, capability() >= 90 ? 1 : 0, {772, 748}},  // Clusters.
  };
}

}  // namespace

int listed_devices() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string_view listed = variable == nullptr ? "" : variable;
  const auto count = static_cast<int>(std::count(listed.begin(), listed.end(), ',')) + 1;
  return listed.empty() ? settings().gpus : std::min(count, settings().gpus);
}

int visible_devices() {
  static const int count = listed_devices();
  return count;
}

// The devices are told apart by their PCI domain.
std::string bus_id(int device) {
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%04X:01:00.0", static_cast<unsigned>(device));
  return text.data();
}

int device_at(const char* bus_id) { return static_cast<int>(std::strtol(bus_id, nullptr, 16)); }

int capability() { return (settings().capability_major * 10) + settings().capability_minor; }

int device_attribute(int attribute) {
  static const auto* const all = new std::vector(properties());
  const auto found = std::find_if(all->begin(), all->end(), [&](const Property& property) {
    return property.attribute == attribute;
  });
  return found == all->end() ? 0 : found->value;
}

void describe_device(void* described, Runtime runtime) {
  auto* out = static_cast<char*>(described);
  const auto layout = static_cast<std::size_t>(runtime);
  std::memset(out, 0, kPropertiesSize[layout]);
  std::snprintf(out, kNameSize, "%s", settings().name.c_str());
  std::memcpy(out + kTotalMemoryOffset, &settings().total, sizeof(Bytes));
  for (const Property& property : properties()) {
    const std::size_t offset = property.offsets[layout];
    if (offset != 0) std::memcpy(out + offset, &property.value, sizeof(int));
  }
}

int resident_blocks(int threads_per_block) {
  const int by_threads = settings().threads_per_multiprocessor / std::max(threads_per_block, 1);
  return std::clamp(by_threads, 1, blocks_per_multiprocessor());
}

}  // namespace allocsim::virtual_gpu
