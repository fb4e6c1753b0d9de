// After a miss: getting memory from the driver, and giving it back to make room.
#include <algorithm>

#include "core/allocators/torch/caching_allocator.hpp"

namespace allocsim::torch {

Block* CachingAllocator::serve_miss(Pool& pool, Bytes rounded) {
  if (limit_ < kUnlimited && settings_.collection_threshold > 0) collect_garbage();
  if (usage_.reserved + settings_.segment_for(rounded) > rejection_limit_) {
    ++stats_.rejections;
    return nullptr;
  }
  if (Block* block = grow(pool, rounded)) return block;
  if (Block* block = borrow(pool, rounded)) return block;
  if (release_oversize(pool, rounded)) {
    if (Block* block = grow(pool, rounded)) return block;
  }
  if (capturing_ || (pool.owner->id != kDefaultPool && !settings_.retries_in_pools)) return nullptr;
  ++stats_.retries;
  empty_cache();
  return grow(pool, rounded);
}

Block* CachingAllocator::grow(Pool& pool, Bytes rounded) {
  const Bytes size = settings_.segment_for(rounded);
  if (usage_.reserved + size > limit_ || upstream_.at_limit()) return nullptr;
  if (expands(pool)) return expand(pool, rounded);
  const auto address = upstream_.malloc(size);
  return address ? add_segment(pool, *address, size, new_segment_rank()) : nullptr;
}

Block* CachingAllocator::borrow(const Pool& pool, Bytes rounded) {
  if (pool.owner->id != kDefaultPool) return nullptr;
  for (const auto& [hash, lender] : lenders_) {
    if (Block* block = best_fit(heap_.pool(lender, pool.stream, pool.small), rounded, false)) {
      return block;
    }
  }
  return nullptr;
}

Block* CachingAllocator::add_segment(Pool& pool, Address address, Bytes size, std::uint64_t rank) {
  Block* block = heap_.add_segment(pool, address, size, rank, false);
  heap_.cache(block);
  stats_.segment.add(pool.small, 1);
  if (size >= settings_.max_split) stats_.oversize_segments.add(false, 1);
  count_growth(pool, size);
  return block;
}

void CachingAllocator::empty_cache() {
  if (capturing_) return;
  finish_delayed_frees();
  release_all(heap_.collectable());
  release_all(heap_.other_releasable());
}

void CachingAllocator::finish_delayed_frees() {
  ++stats_.syncs;
  upstream_.synchronize();
  const auto in_turn = [](const Block* a, const Block* b) { return a->since < b->since; };
  for (const Block* block : awaiting_.sorted(in_turn)) complete(block->id);
}

void CachingAllocator::release_all(const Roster& idle) {
  for (Block* block : idle.sorted(precedes)) release(block);
}

void CachingAllocator::release(Block* block) {
  if (block->expandable) {
    const auto [address, size] = Heap::whole_pages(*block);
    upstream_.unmap(address, size);
    mark_unmapped(block, address, size);
  } else {
    upstream_.free(block->address);
    drop_segment(block);
  }
}

void CachingAllocator::drop_segment(Block* block) {
  stats_.segment.subtract(block->pool->small, 1);
  if (block->size >= settings_.max_split) stats_.oversize_segments.subtract(false, 1);
  heap_.uncache(block);
  count_release(*block->pool, block->size);
  heap_.destroy(block);
}

// Gives back one oversize block that makes enough room, or else several, the largest first.
bool CachingAllocator::release_oversize(Pool& pool, Bytes rounded) {
  if (settings_.max_split >= kUnlimited) return false;
  const Bytes wanted = std::max(rounded, settings_.max_split);
  Bytes released = 0;
  while (released < wanted) {
    Block* block = pool.free.first_from(wanted);
    if (block == nullptr) block = pool.free.last_below(wanted);
    if (block == nullptr || block->size < settings_.max_split) return false;
    if (block->expandable || !block->is_whole_segment()) return false;
    released += block->size;
    release(block);
  }
  return true;
}

// Each pass releases every segment of at least the mean age, even when fewer would do.
void CachingAllocator::collect_garbage() {
  const auto threshold =
      static_cast<Bytes>(settings_.collection_threshold * static_cast<double>(limit_));
  if (usage_.reserved <= threshold || settings_.expandable) return;
  std::vector<Block*> oldest_last = heap_.collectable().sorted(
      [](const Block* a, const Block* b) { return a->since > b->since; });
  std::uint64_t total_age = 0;
  for (const Block* block : oldest_last) total_age += heap_.age(*block);

  while (usage_.reserved > threshold && !oldest_last.empty()) {
    const std::uint64_t mean_age = (total_age + oldest_last.size() - 1) / oldest_last.size();
    while (!oldest_last.empty() && heap_.age(*oldest_last.back()) >= mean_age) {
      total_age -= heap_.age(*oldest_last.back());
      release(oldest_last.back());
      oldest_last.pop_back();
    }
  }
}

void CachingAllocator::count_growth(const Pool& pool, Bytes size) {
  ++stats_.device_allocs;
  stats_.reserved_bytes.add(pool.small, size);
  usage_.reserved += size;
  usage_.committed = upstream_.committed();
  peaks_.observe(usage_);
}

void CachingAllocator::count_release(const Pool& pool, Bytes size) {
  ++stats_.device_frees;
  stats_.reserved_bytes.subtract(pool.small, size);
  usage_.reserved -= size;
  usage_.committed = upstream_.committed();
}

}  // namespace allocsim::torch
