// What a replay finds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/allocators/allocator.hpp"

namespace allocsim {

// The state after one request.
struct Sample {
  Usage usage;
  Address address = 0;  // Where an allocation landed.
};

struct Failure {
  std::size_t request = 0;
  Usage usage;  // After every attempt to make room.
};

struct Outcome {
  Peaks peaks;
  Counters counters;
  std::vector<Failure> failures;
  std::uint64_t address_ties = 0;

  // The starting state, then one sample a request. Kept only when asked for.
  std::vector<Sample> timeline;
  std::vector<BlockInfo> layout;  // At the end. Kept with the timeline.

  void open_timeline(const Allocator& allocator, std::size_t requests) {
    timeline.reserve(requests + 1);
    timeline.push_back({allocator.usage(), 0});
  }

  void close(const Allocator& allocator) {
    peaks = allocator.peaks();
    counters = allocator.counters();
    address_ties = allocator.address_ties();
    if (!timeline.empty()) layout = allocator.layout();
  }
};

}  // namespace allocsim
