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
    Tenant& tenant = move_in(block.address, block.requested, *ranges_.at(block.address));
    if (block.awaiting) delay(tenant, {});
  }
}

void Occupancy::add(const Range& range) {
  if (!ranges_.add(range)) reject("the new segment at ", Hex{range.address}, " overlaps another");
  reserved_ += range.size;
  pool_bytes_[range.pool] += range.size;
  if (is_idle(range)) ++idle_segments_;
}

Occupancy::Tenant& Occupancy::move_in(Address address, Bytes requested, Range& range) {
  Tenant& tenant = tenants_[address];
  if (tenant.state != State::Gone) {
    reject("a block is allocated at ", Hex{address}, ", where another is still in use");
  }
  if (is_idle(range)) --idle_segments_;
  if (!range.expandable) ++range.blocks;
  tenant = {range.expandable ? nullptr : &range, requested, next_id_++, range.stream, range.pool};
  tenant.state = State::Live;
  return tenant;
}

const Occupancy::Tenant& Occupancy::allocate(const Event& event) {
  Range* range = ranges_.at(event.address);
  if (range == nullptr || ranges_.at(event.address + event.size - 1) == nullptr) {
    reject("the ", event.size, " bytes allocated at ", Hex{event.address}, " lie in no segment");
  }
  Tenant& tenant = move_in(event.address, event.size, *range);
  tenant.stack = event.stack;
  return tenant;
}

Occupancy::Tenant& Occupancy::tenant_to_free(const Event& event) {
  const auto entry = tenants_.find(event.address);
  if (entry == tenants_.end()) {
    reject("the block at ", Hex{event.address}, " is freed, but was never allocated");
  }
  Tenant& tenant = entry->second;
  if (tenant.state == State::Gone ||
      (tenant.state == State::Awaiting && event.what == Happening::FreeRequested)) {
    reject("double free: the block at ", Hex{event.address}, " was already freed");
  }
  return tenant;
}

void Occupancy::delay(Tenant& tenant, const Event& event) {
  tenant.state = State::Awaiting;
  tenant.freed_at = event.index;
  ++awaiting_;
}

void Occupancy::evict(Tenant& tenant) {
  if (tenant.state == State::Awaiting) --awaiting_;
  tenant.state = State::Gone;
  if (tenant.segment == nullptr) return;
  --tenant.segment->blocks;
  if (is_idle(*tenant.segment)) ++idle_segments_;
}

Clue Occupancy::grow(const Event& event) {
  Clue clue{event, 0, reserved_};
  PoolId& pool = current_pools_[event.pool];
  if (const auto bytes = pool_bytes_.find(pool);
      pool != kDefaultPool && bytes != pool_bytes_.end() && bytes->second == 0) {
    pool = static_cast<PoolId>(recorded_pools_.size());
    recorded_pools_.push_back(event.pool);
  }
  clue.event.pool = pool;
  add({{event.address, event.address, event.size, event.stream, pool, false, event.expandable()},
       0,
       event.stack});
  return clue;
}

void Occupancy::classify(Clue& growth, bool small) {
  growth.small = small;
  if (Range* range = ranges_.at(growth.event.address)) range->small = small;
}

Clue Occupancy::shrink(const Event& event) {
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

  Clue clue{event, 0, reserved_, range->birth, range->small};
  clue.event.pool = range->pool;
  if (is_idle(*range)) --idle_segments_;
  pool_bytes_[range->pool] -= event.size;
  reserved_ -= ranges_.cut(event.address, event.size);
  return clue;
}

const Occupancy::Tenant* Occupancy::tenant_at(Address address) const {
  const auto entry = tenants_.find(address);
  return entry != tenants_.end() && entry->second.state != State::Gone ? &entry->second : nullptr;
}

}  // namespace allocsim::snapshot
