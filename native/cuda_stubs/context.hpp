// This process's share of the card: the driver model, behind a lock.
#pragma once

#include <cstdint>
#include <mutex>
#include <unordered_set>
#include <vector>

#include "core/allocators/cuda_async/stream_ordered.hpp"
#include "core/driver/driver.hpp"

namespace allocsim::virtual_gpu {

// The driver API and the runtime give these the same numbers.
enum Status : std::uint16_t {
  kSuccess = 0,
  kInvalidValue = 1,
  kNoMemory = 2,
  kInvalidDevice = 101,
  kNotReady = 600,
  kNotSupported = 801,
};

using Handle = std::uint64_t;

// No part of the host's memory lies among these addresses.
inline constexpr Address kAddressesEnd = 3 * kFirstAddress;

inline bool is_on_device(const void* pointer) {
  const auto address = reinterpret_cast<Address>(pointer);
  return address >= kFirstAddress && address < kAddressesEnd;
}

class Context {
 public:
  // The first call creates it, and charges it to the card.
  static Context& get();

  void load_libraries();
  Status add_communicator();
  int communicators();
  Bytes free_memory();
  Handle new_handle();

  Status malloc(Address* address, Bytes size);
  Status free(Address address);

  Status reserve(Address* address, Bytes size);
  Status unreserve(Address address, Bytes size);
  Status create_pages(Handle* handle, Bytes size);
  Status release_pages(Handle handle);

  Status malloc_async(Address* address, Bytes size, Handle stream);
  Status free_async(Address address);
  void synchronize();
  void trim_pool(Bytes kept);
  void set_release_threshold(Bytes threshold);
  Usage pool_usage();
  Usage pool_peak(bool reset);

 private:
  class Call;

  Context();
  Bytes room() const;

  std::mutex mutex_;
  Driver driver_;
  StreamOrderedPool pool_;
  Usage pool_peak_;
  Bytes overhead_;
  bool has_libraries_ = false;
  int communicators_ = 0;
  Handle last_handle_ = 0x1000;
  std::unordered_set<Address> allocations_;
  IntegerMap<Bytes> reservations_;
  IntegerMap<Bytes> pages_;
  IntegerMap<BlockId> pool_blocks_;
  IntegerMap<StreamId> streams_;
  std::vector<BlockId> spare_ids_;
};

}  // namespace allocsim::virtual_gpu
