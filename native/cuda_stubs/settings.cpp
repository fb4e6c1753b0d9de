#include "cuda_stubs/settings.hpp"

#include <cstdio>
#include <cstdlib>
#include <iterator>
#include <sstream>

namespace allocsim::virtual_gpu {
namespace {

std::string text(const char* key) {
  const std::string variable = std::string("ALLOCSIM_VIRTUAL_") + key;
  const char* value = std::getenv(variable.c_str());
  if (value == nullptr) {
    std::fprintf(stderr, "allocsim's virtual GPU was loaded without %s\n", variable.c_str());
    std::_Exit(2);
  }
  return value;
}

Bytes number(const char* key) { return std::strtoull(text(key).c_str(), nullptr, 10); }
int small_number(const char* key) { return static_cast<int>(number(key)); }

Settings read() {
  Settings card;
  card.name = text("NAME");
  card.board = text("PROCESS_TABLE");
  card.rules.alignment = number("ALIGNMENT");
  card.rules.small_limit = number("SMALL_LIMIT");
  card.rules.chunk = number("CHUNK");
  card.rules.page = number("PAGE");
  std::istringstream limits(text("CLASS_LIMITS"));
  card.rules.class_limits.assign(std::istream_iterator<Bytes>(limits), {});
  card.rules.placement = static_cast<Placement>(number("PLACEMENT"));
  card.rules.release_empty_chunks = number("RELEASE_EMPTY_CHUNKS") != 0;
  card.rules.reuse_tails = number("REUSE_TAILS") != 0;
  card.rules.addresses = static_cast<AddressOrder>(number("ADDRESSES"));
  card.pool_step = number("POOL_STEP");
  card.total = number("CUDA_TOTAL");
  card.driver_reserve = number("DRIVER_RESERVE");
  card.unusable = number("UNUSABLE");
  card.unlisted = number("UNLISTED");
  std::istringstream costs(text("OVERHEADS"));
  for (double& cost : card.costs) costs >> cost;
  card.lag = number("LAG");
  card.gpus = small_number("GPUS");
  card.capability_major = small_number("CAPABILITY_MAJOR");
  card.capability_minor = small_number("CAPABILITY_MINOR");
  card.multiprocessors = small_number("MULTIPROCESSORS");
  card.threads_per_multiprocessor = small_number("THREADS_PER_MULTIPROCESSOR");
  card.l2_cache = small_number("L2_CACHE");
  card.memory_bus_bits = small_number("MEMORY_BUS_BITS");
  card.clock_mhz = small_number("CLOCK_MHZ");
  card.memory_clock_mhz = small_number("MEMORY_CLOCK_MHZ");
  return card;
}

}  // namespace

const Settings& settings() {
  // Never destroyed: libraries still call CUDA while the process exits.
  static const Settings* const the = new Settings(read());
  return *the;
}

}  // namespace allocsim::virtual_gpu
