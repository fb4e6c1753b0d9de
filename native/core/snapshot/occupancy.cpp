#include "core/snapshot/occupancy.hpp"

#include <numeric>

#include "core/errors.hpp"

namespace allocsim::snapshot {

Occupancy::Occupancy(const Start& start, std::size_t recorded_pools)
    : current_pools_(recorded_pools) {
  std::iota(current_pools_.begin(), current_pools_.end(), 0);
  recorded_pools_ = current_pools_;
  for (const Segment& segment : start.segments) add({segment});
  for (const StartBlock& block : start.blocks) {
    LiveBlock& live_block = move_in(block.address, block.requested, *ranges_.at(block.address));
    if (block.awaiting) delay(live_block, {});
  }
}

void Occupancy::add(const Range& range) {
  if (!ranges_.add(range)) reject("the new segment at ", Hex{range.address}, " overlaps another");
  reserved_ += range.size;
  pool_bytes_[range.pool] += range.size;
  if (is_idle(range)) ++idle_segments_;
}

Occupancy::LiveBlock& Occupancy::move_in(Address address, Bytes requested, Range& range) {
  LiveBlock& live_block = live_blocks_[address];
  if (live_block.state != State::Gone) {
    reject("a block is allocated at ", Hex{address}, ", where another is still in use");
  }
  if (is_idle(range)) --idle_segments_;
  if (!range.expandable) ++range.blocks;
  live_block = {range.expandable ? nullptr : &range, requested, next_id_++, range.stream,
                range.pool};
  live_block.state = State::Live;
  return live_block;
}

const Occupancy::LiveBlock& Occupancy::allocate(const Event& event) {
  Range* range = ranges_.at(event.address);
  if (range == nullptr || ranges_.at(event.address + event.size - 1) == nullptr) {
    reject("the ", event.size, " bytes allocated at ", Hex{event.address}, " lie in no segment");
  }
  LiveBlock& live_block = move_in(event.address, event.size, *range);
  live_block.stack = event.stack;
  return live_block;
}

Occupancy::LiveBlock& Occupancy::tenant_to_free(const Event& event) {
  const auto entry = live_blocks_.find(event.address);
  if (entry == live_blocks_.end()) {
    reject("the block at ", Hex{event.address}, " is freed, but was never allocated");
  }
  LiveBlock& live_block = entry->second;
  if (live_block.state == State::Gone ||
      (live_block.state == State::Awaiting && event.action == Action::FreeRequested)) {
    reject("double free: the block at ", Hex{event.address}, " was already freed");
  }
  return live_block;
}

void Occupancy::delay(LiveBlock& live_block, const Event& event) {
  live_block.state = State::Awaiting;
  live_block.freed_at = event.index;
  ++awaiting_;
}

void Occupancy::evict(LiveBlock& live_block) {
  if (live_block.state == State::Awaiting) --awaiting_;
  live_block.state = State::Gone;
  if (live_block.segment == nullptr) return;
  --live_block.segment->blocks;
  if (is_idle(*live_block.segment)) ++idle_segments_;
}

AllocatorEvent Occupancy::grow(const Event& event) {
  AllocatorEvent step{event, 0, reserved_};
  PoolId& pool = current_pools_[event.pool];
  if (const auto bytes = pool_bytes_.find(pool);
      pool != kDefaultPool && bytes != pool_bytes_.end() && bytes->second == 0) {
    pool = static_cast<PoolId>(recorded_pools_.size());
    recorded_pools_.push_back(event.pool);
  }
  step.event.pool = pool;
  add({{event.address, event.address, event.size, event.stream, pool, false, event.expandable()},
       0,
       event.stack});
  return step;
}

void Occupancy::classify(AllocatorEvent& growth, bool small) {
  growth.small = small;
  if (Range* range = ranges_.at(growth.event.address)) range->small = small;
}

AllocatorEvent Occupancy::shrink(const Event& event) {
  const Range* range = ranges_.at(event.address);
  const bool matches =
      range != nullptr && range->expandable == event.expandable() &&
      (range->expandable || (range->address == event.address && range->size == event.size));
  if (!matches) reject("the memory released at ", Hex{event.address}, " is no segment's");
  if (range->blocks > 0) reject("the segment at ", Hex{event.address}, " is released while in use");
  for (Address at = event.address; range->expandable && at < event.address + event.size;) {
    const Range* part = ranges_.at(at);
    if (part == nullptr || !part->expandable) reject("the pages at ", Hex{at}, " were not mapped");
    at = part->address + part->size;
  }

  AllocatorEvent step{event, 0, reserved_, range->alloc_stack, range->small};
  step.event.pool = range->pool;
  if (is_idle(*range)) --idle_segments_;
  pool_bytes_[range->pool] -= event.size;
  reserved_ -= ranges_.cut(event.address, event.size);
  return step;
}

const Occupancy::LiveBlock* Occupancy::tenant_at(Address address) const {
  const auto entry = live_blocks_.find(address);
  return entry != live_blocks_.end() && entry->second.state != State::Gone ? &entry->second
                                                                           : nullptr;
}

}  // namespace allocsim::snapshot
