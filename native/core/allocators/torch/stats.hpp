// The counters of torch.cuda.memory_stats().
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "core/allocators/allocator.hpp"

namespace allocsim::torch {

// A value and its peak. It stores the distance between them, so that a change is one instruction
// and a branch that is hardly ever taken.
class Level {
 public:
  std::int64_t current() const { return peak_ - headroom_; }
  std::int64_t peak() const { return peak_; }

  void raise(std::int64_t amount) {
    headroom_ -= amount;
    if (__builtin_expect(static_cast<long>(headroom_ < 0), 0) != 0) forget_peak();
  }
  void lower(std::int64_t amount) { headroom_ += amount; }

  void forget_peak() {
    peak_ -= headroom_;
    headroom_ = 0;
  }

 private:
  std::int64_t headroom_ = 0;
  std::int64_t peak_ = 0;
};

// One quantity, over all pools and for each size of pool.
struct Gauge {
  struct Part {
    Level level;
    std::uint64_t gained = 0;
  };

  Level all;
  std::array<Part, 2> parts;  // Large, then small.

  void add(bool small, std::uint64_t amount) {
    change(small, static_cast<std::int64_t>(amount), amount);
  }

  void subtract(bool small, std::uint64_t amount) {
    all.lower(static_cast<std::int64_t>(amount));
    parts[small ? 1 : 0].level.lower(static_cast<std::int64_t>(amount));
  }

  void shift(bool small, std::int64_t amount) {
    change(small, amount, static_cast<std::uint64_t>(std::max<std::int64_t>(amount, 0)));
  }

 private:
  void change(bool small, std::int64_t amount, std::uint64_t gain) {
    Part& part = parts[small ? 1 : 0];
    all.raise(amount);
    part.level.raise(amount);
    part.gained += gain;
  }
};

struct Stats {
  Gauge allocation, allocated_bytes;
  Gauge requested_bytes;
  Gauge active, active_bytes;  // Kept only once `active_differs`: until then they are the above.
  bool active_differs = false;
  Gauge segment, reserved_bytes;
  Gauge inactive_split, inactive_split_bytes;
  Gauge oversize_allocations, oversize_segments;
  std::uint64_t retries = 0;
  std::uint64_t ooms = 0;
  std::uint64_t rejections = 0;
  std::uint64_t device_allocs = 0;
  std::uint64_t device_frees = 0;
  std::uint64_t syncs = 0;

  void separate_active() {
    if (std::exchange(active_differs, true)) return;
    active = allocation;
    active_bytes = allocated_bytes;
  }

  // Keeps the present values and forgets how they were reached.
  void forget_history();
  Counters named() const;
};

}  // namespace allocsim::torch
