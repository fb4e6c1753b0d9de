// Expandable segments: a wide reservation of addresses, with pages mapped where they are needed.
#include <algorithm>

#include "core/allocators/torch/caching_allocator.hpp"
#include "core/errors.hpp"

namespace allocsim::torch {
namespace {

// Each miss searches the holes in turn. It takes over 200 GiB of pages to have this many.
constexpr std::size_t kMostHoles = 10'000;

// The lowest run of free and unmapped blocks that includes a hole and can hold `size`.
Block* lowest_run(const Pool& pool, Bytes size) {
  std::size_t passed = 0;
  for (const auto& [address, hole] : pool.unmapped) {
    if (passed++ > kMostHoles) {
      reject("an expandable segment has more than ", kMostHoles, " holes, which is the limit");
    }
    Block* first = is(hole->below, State::Free) ? hole->below : hole;
    for (const Block* last = first; is(last, State::Free) || is(last, State::Unmapped);
         last = last->above) {
      if (last->end() - first->address >= size) return first;
    }
  }
  return nullptr;
}

}  // namespace

Bytes CachingAllocator::reservation_size(const Pool& pool) const {
  const Bytes total = std::min(upstream_.total(), kLargestBlock);
  return round_up(total + (total / 8), pool.page);
}

Block* CachingAllocator::expand(Pool& pool, Bytes rounded) {
  Block* block = lowest_run(pool, rounded);
  if (block == nullptr) {
    const auto address = upstream_.reserve(reservation_size(pool));
    if (!address) return nullptr;
    block = add_reservation(pool, *address, new_segment_rank());
    if (block->size < rounded) return nullptr;
  }
  if (block->state == State::Unmapped) block = map_pages(block, rounded);
  // Pages mapped here stay mapped if a later step fails.
  while (block != nullptr && block->size < rounded) {
    block = map_pages(block->above, rounded - block->size);
  }
  return block;
}

Block* CachingAllocator::add_reservation(Pool& pool, Address address, std::uint64_t rank) {
  Block* hole = heap_.add_segment(pool, address, reservation_size(pool), rank, true);
  pool.unmapped[address] = hole;
  return hole;
}

Block* CachingAllocator::map_pages(Block* hole, Bytes size) {
  size = std::min(round_up(size, hole->pool->page), hole->size);
  return upstream_.map(hole->address, size) ? mark_mapped(hole, size) : nullptr;
}

Block* CachingAllocator::mark_mapped(Block* hole, Bytes size) {
  Pool& pool = *hole->pool;
  pool.unmapped.erase(hole->address);
  if (size < hole->size) {
    Block* rest = heap_.split(hole, size);
    rank_as_new(rest);
    pool.unmapped[rest->address] = rest;
  }
  Block* block = heap_.merge_and_cache(hole);
  count_growth(pool, size);
  return block;
}

void CachingAllocator::mark_unmapped(Block* block, Address address, Bytes size) {
  Pool& pool = *block->pool;
  heap_.uncache(block);
  if (address > block->address) {
    Block* head = block;
    block = heap_.split(head, address - head->address);
    rank_as_new(head);
    heap_.cache(head);
  }
  if (size < block->size) {
    Block* tail = heap_.split(block, size);
    rank_as_new(tail);
    heap_.cache(tail);
  }

  const std::uint64_t rank = block->rank;
  if (is(block->above, State::Unmapped)) {
    pool.unmapped.erase(block->above->address);
    heap_.absorb_above(block);
  }
  if (is(block->below, State::Unmapped)) {
    block = block->below;
    heap_.absorb_above(block);
  }
  block->rank = rank;
  block->state = State::Unmapped;
  pool.unmapped[block->address] = block;
  if (block->is_whole_segment()) {
    upstream_.unreserve(block->address, block->size);
    pool.unmapped.erase(block->address);
    heap_.destroy(block);
  }
  count_release(pool, size);
}

}  // namespace allocsim::torch
