// The counters of torch.cuda.memory_stats().
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/allocators/allocator.hpp"

namespace allocsim::torch {

struct Gauge {
  std::uint64_t current = 0;
  std::uint64_t peak = 0;
  std::uint64_t gained = 0;

  void add(std::uint64_t amount) {
    current += amount;
    gained += amount;
    peak = std::max(peak, current);
  }
  void subtract(std::uint64_t amount) { current -= amount; }
};

// A gauge for the small pools, one for the large, and the peak of their sum.
struct PoolGauges {
  std::array<Gauge, 2> by_size;  // Large, then small.
  std::uint64_t peak = 0;

  void add(bool small, std::uint64_t amount) {
    of(small).add(amount);
    peak = std::max(peak, by_size[0].current + by_size[1].current);
  }
  void subtract(bool small, std::uint64_t amount) { of(small).subtract(amount); }

  void move_to(bool small, std::uint64_t value) {
    const std::uint64_t before = of(small).current;
    of(small).current = std::min(before, value);
    add(small, value - of(small).current);
  }

  Gauge& of(bool small) { return by_size[small ? 1 : 0]; }
};

struct Stats {
  PoolGauges allocation, allocated_bytes;
  PoolGauges active, active_bytes, requested_bytes;
  PoolGauges segment, reserved_bytes;
  PoolGauges inactive_split, inactive_split_bytes;
  Gauge oversize_allocations, oversize_segments;
  std::uint64_t retries = 0;
  std::uint64_t ooms = 0;
  std::uint64_t rejections = 0;
  std::uint64_t device_allocs = 0;
  std::uint64_t device_frees = 0;
  std::uint64_t syncs = 0;

  // Keeps the present values and forgets how they were reached.
  void forget_history();
  Counters named() const;
};

}  // namespace allocsim::torch
