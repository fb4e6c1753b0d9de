#pragma once

#include <cstdint>

#include "core/trace.hpp"

namespace allocsim::torch {

struct BlockPool;

enum class State : std::uint8_t { Free, Live, Awaiting, Unmapped };

// A stretch of a segment. Its address never changes: a split or a merge keeps the lower block.
// What a search or a merge reads shares the first cache line.
struct alignas(64) Block {
  Bytes size = 0;
  std::uint64_t serial = 0;  // Breaks ties in size: see TieBreak.
  Address address = 0;
  Block* prev_in_bin = nullptr;  // Its neighbours in a Bin,
  Block* next_in_bin = nullptr;
  Block* prev = nullptr;  // and in its segment.
  Block* next = nullptr;
  BlockId id = 0;
  std::uint16_t bin = 0;
  State state = State::Free;
  bool is_shortcut = false;

  BlockPool* pool = nullptr;
  Address origin = 0;   // The segment's first address.
  Bytes idle = 0;       // When free: the part that could go back to the driver.
  Bytes requested = 0;  // When in use.
  // When it became free, by the count of searches; or began to wait, by the count of such frees.
  std::uint64_t since = 0;
  Block* next_in_list = nullptr;
  Block** link_in_list = nullptr;  // What points to it there.
  bool expandable = false;

  Address end() const { return address + size; }
  bool is_whole_segment() const { return prev == nullptr && next == nullptr; }
};

inline bool is(const Block* block, State state) {
  return block != nullptr && block->state == state;
}

// In the search for a fit, a block counts the unmapped addresses that it could grow into.
inline Bytes expandable_size(const Block* block) {
  return block->size + (is(block->next, State::Unmapped) ? block->next->size : 0);
}

// The order in which free blocks are tried.
inline bool precedes(const Block* a, const Block* b) {
  // Borrowing as in a subtraction needs no branches, and these would be hard to predict.
  const std::uint64_t by_address = a->address < b->address ? 1 : 0;
  const std::uint64_t by_serial = a->serial < b->serial + by_address ? 1 : 0;
  return a->size < b->size + by_serial;
}

}  // namespace allocsim::torch
