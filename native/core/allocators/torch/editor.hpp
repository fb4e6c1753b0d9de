#pragma once

#include <cstdint>

#include "core/allocators/torch/caching_allocator.hpp"

namespace allocsim::torch {

// Puts a caching allocator into a state that a recording dictates: its start, or a step on which
// the model disagreed. The caller keeps the driver in step. An edit that the present state rules
// out returns false or null.
class Editor {
 public:
  explicit Editor(CachingAllocator& allocator) : allocator_(allocator), heap_(allocator.heap_) {}

  Pool& pool_of(const Segment& segment) {
    return heap_.pool(segment.pool, segment.stream, segment.small);
  }
  Block* block_at(Address address) { return heap_.block_at(address); }

  // Adds free memory. An expandable range joins the reservation at its origin, or opens it.
  bool add(const Segment& segment, std::uint64_t rank);
  bool add(const Segment& segment) { return add(segment, allocator_.new_segment_rank()); }

  // Removes a free segment, or free pages of an expandable one.
  bool remove(Address address, Bytes size);

  // Allocates at an address. With a `size` of 0 the allocator's rules choose the block's size.
  Block* place(const Request& request, Address address, Bytes size = 0);

  void set_rank(Block* block, std::uint64_t rank);

  // Ends the laying out of a starting state, whose ranks all lie below `next_rank`.
  void begin_run(std::uint64_t next_rank);

 private:
  Block* hole_for(const Segment& range, std::uint64_t rank);
  void shrink(Block* block, Bytes size);

  CachingAllocator& allocator_;
  Heap& heap_;
};

}  // namespace allocsim::torch
