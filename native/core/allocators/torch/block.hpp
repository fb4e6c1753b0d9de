#pragma once

#include <cstdint>
#include <tuple>

#include "core/trace.hpp"

namespace allocsim::torch {

struct Pool;

enum class State : std::uint8_t { Free, Live, Awaiting, Unmapped };

// A stretch of a segment. Its address never changes: a split or a merge keeps the lower block.
struct Block {
  Bytes size = 0;
  std::uint64_t rank = 0;  // Breaks ties in size: see TieBreak.
  Address address = 0;
  Address origin = 0;  // The segment's first address.
  Block* below = nullptr;
  Block* above = nullptr;
  Pool* pool = nullptr;

  // While it is free.
  Block* parent = nullptr;  // These three belong to FreeList.
  Block* lesser = nullptr;
  Block* greater = nullptr;
  Bytes idle = 0;  // The part of it that could go back to the driver.

  // While it is in use.
  Bytes requested = 0;
  BlockId id = 0;

  // When it became free, by the count of searches; or began to wait, by the count of such frees.
  std::uint64_t since = 0;
  std::uint32_t slot = 0;  // Its place in a Roster: of idle blocks, or of waiting ones.
  std::uint16_t bin = 0;
  State state = State::Free;
  bool expandable = false;

  Address end() const { return address + size; }
  bool is_whole_segment() const { return below == nullptr && above == nullptr; }
};

inline bool is(const Block* block, State state) {
  return block != nullptr && block->state == state;
}

// In the search for a fit, a block counts the unmapped addresses that it could grow into.
inline Bytes reach(const Block* block) {
  return block->size + (is(block->above, State::Unmapped) ? block->above->size : 0);
}

// The order in which free blocks are tried.
inline bool precedes(const Block* a, const Block* b) {
  return std::tie(a->size, a->rank, a->address) < std::tie(b->size, b->rank, b->address);
}

}  // namespace allocsim::torch
