#include "core/allocators/torch/state_editor.hpp"

#include <iterator>

namespace allocsim::torch {

bool StateEditor::add(const Segment& segment, std::uint64_t serial) {
  if (!segment.expandable) {
    allocator_.add_segment(pool_of(segment), segment.address, segment.size, serial);
    return true;
  }
  Block* hole = hole_for(segment, serial);
  if (segment.address + segment.size > hole->end()) return false;
  if (segment.address > hole->address) {
    hole = heap_.split(hole, segment.address - hole->address);
  }
  allocator_.mark_mapped(hole, segment.size);
  return true;
}

Block* StateEditor::hole_for(const Segment& range, std::uint64_t serial) {
  BlockPool& pool = pool_of(range);
  if (const auto above = pool.unmapped.upper_bound(range.address); above != pool.unmapped.begin()) {
    Block* hole = std::prev(above)->second;
    // Where the topmost hole ends is unknown, so an address inside it may be another reservation's.
    const bool encloses = hole->next != nullptr && range.address < hole->end();
    if (encloses || hole->address == range.address || hole->origin == range.origin) return hole;
  }
  return allocator_.add_reservation(pool, range.origin, serial);
}

bool StateEditor::remove(Address address, Bytes size) {
  Block* block = block_at(address);
  if (is(block, State::Live) || is(block, State::Awaiting)) {
    if (address < block->address + block->requested) return false;
    shrink(block, address - block->address);
    block = block->next;
  }
  if (block == nullptr || address + size > block->end()) return false;
  if (block->expandable) {
    allocator_.mark_unmapped(block, address, size);
    return true;
  }
  if (!block->is_whole_segment() || block->size != size) return false;
  allocator_.drop_segment(block);
  return true;
}

Block* StateEditor::place(const Request& request, Address address, Bytes size) {
  Block* block = block_at(address);
  if (block == nullptr) return nullptr;
  if (block->state != State::Free) {
    // The model may have given an earlier block more than the recorded allocator did.
    if (address < block->address + block->requested) return nullptr;
    shrink(block, address - block->address);
    block = block->next;
  }
  const Bytes available = block->end() - address;
  if (request.size > available || size > available) return nullptr;
  if (address > block->address) {
    Block* head = block;
    heap_.uncache(head);
    block = heap_.split(head, address - head->address);
    heap_.cache(head);
    heap_.cache(block);
  }
  if (size == 0) {
    size = allocator_.size_after_split(*block->pool, available,
                                       allocator_.settings_.round_size(request.size));
  }
  allocator_.occupy(block, request, size);
  return block;
}

void StateEditor::shrink(Block* block, Bytes size) {
  const Bytes excess = block->size - size;
  const bool small = block->pool->small;
  Stats& stats = allocator_.stats_;
  stats.separate_active();
  stats.active_bytes.subtract(small, excess);
  if (block->state == State::Live) {
    stats.allocated_bytes.subtract(small, excess);
    allocator_.usage_.allocated -= excess;
    const Bytes oversize = allocator_.settings_.max_split_size;
    if (block->size >= oversize && size < oversize) stats.oversize_allocations.subtract(false, 1);
  } else {
    allocator_.usage_.awaiting_streams -= excess;
  }
  heap_.merge_and_cache(heap_.split(block, size));
  allocator_.settle_splits(*block->pool);
}

void StateEditor::set_serial(Block* block, std::uint64_t serial) {
  const bool listed = block->state == State::Free;
  if (listed) heap_.uncache(block);
  block->serial = serial;
  if (listed) heap_.cache(block);
}

void StateEditor::begin_run(std::uint64_t next_serial) {
  heap_.drop_index();
  allocator_.next_serial_ = next_serial;
  allocator_.stats_.forget_history();
  allocator_.peaks_ = {};
  allocator_.peaks_.observe(allocator_.usage_);
}

}  // namespace allocsim::torch
