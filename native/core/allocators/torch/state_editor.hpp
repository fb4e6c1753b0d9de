#pragma once

#include <cstdint>

#include "core/allocators/torch/caching_allocator.hpp"

namespace allocsim::torch {

// Puts a caching allocator into a state that a recording dictates: its start, or a step on which
// the model disagreed. The caller keeps the driver in step. An edit that the present state rules
// out returns false or null.
class StateEditor {
 public:
  explicit StateEditor(CachingAllocator& allocator)
      : allocator_(allocator), heap_(allocator.heap_) {}

  BlockPool& pool_of(const Segment& segment) {
    return heap_.get_pool(segment.pool, segment.stream, segment.small);
  }
  Block* block_at(Address address) { return heap_.block_at(address); }

  // Adds free memory. An expandable range joins the reservation at its origin, or opens it.
  bool add(const Segment& segment, std::uint64_t serial);
  bool add(const Segment& segment) { return add(segment, allocator_.new_segment_serial()); }

  // Removes a free segment, or free pages of an expandable one.
  bool remove(Address address, Bytes size);

  // Allocates at an address. With a `size` of 0 the allocator's rules choose the block's size.
  Block* place(const Request& request, Address address, Bytes size = 0);

  void set_serial(Block* block, std::uint64_t serial);

  // Ends the laying out of a starting state, whose serials all lie below `next_serial`.
  void begin_run(std::uint64_t next_serial);

 private:
  Block* hole_for(const Segment& range, std::uint64_t serial);
  void shrink(Block* block, Bytes size);

  CachingAllocator& allocator_;
  Heap& heap_;
};

}  // namespace allocsim::torch
