// Separates a device's raw events into the program's requests and the allocator's calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/snapshot/raw.hpp"
#include "core/snapshot/rewind.hpp"

namespace allocsim::snapshot {

struct RecordedFailure {
  Bytes reserved = 0;
  Bytes device_free = 0;
  std::uint32_t request = 0;
};

struct DeviceTrace {
  Start start;
  std::vector<Request> requests;
  std::vector<PoolTraits> pools;

  std::vector<Address> addresses;
  std::vector<RecordedCall> calls;
  std::vector<FinalBlock> final_blocks;
  std::vector<RecordedFailure> failures;
  Bytes highest_reserved = 0;
  std::size_t forced_completions = 0;
};

DeviceTrace interpret(RawSnapshot& snapshot, std::uint32_t device);

}  // namespace allocsim::snapshot
