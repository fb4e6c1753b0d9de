// Laying out the state in which a recording began.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "core/allocators/torch/caching_allocator.hpp"
#include "core/driver/driver.hpp"
#include "core/trace.hpp"

namespace allocsim {

// What the allocator knew and a snapshot doesn't say.
struct HiddenState {
  // The likeliest values, before the recorded choices have been looked at.
  explicit HiddenState(const Program& program);

  std::vector<Bytes> block_sizes;  // Of the starting blocks; 0 leaves it to the rules.
  std::vector<PoolTraits> pools;
  Bytes total = kUnlimited;  // The card's, which sets the size of expandable reservations.

  // Ages, as a permutation of 1 to n: each segment's, then each block's and that of the free space
  // above it.
  std::vector<std::uint32_t> serials;
};

// Charges a starting segment to the driver, and says where it lies in this replay.
using Locator = std::function<std::optional<Segment>(const Segment&)>;

// Returns false, leaving the allocator unusable, when the locator has no room for a segment.
bool restore_start(torch::CachingAllocator& allocator, const Program& program,
                   const HiddenState& hidden, const Locator& locate);

// Restores the starting state at addresses that `driver` chooses.
bool restore_start(torch::CachingAllocator& allocator, const Program& program,
                   const HiddenState& hidden, Driver& driver);

// Where the next starting block begins, or else where the segment ends.
Address limit_of(const Program& program, BlockId start_block);

}  // namespace allocsim
