// The common path: a request that the cache can serve, and a free.
#include "core/allocators/torch/caching_allocator.hpp"

#include <algorithm>
#include <cmath>

namespace allocsim::torch {

CachingAllocator::CachingAllocator(Upstream& upstream, const Settings& settings)
    : upstream_(upstream), settings_(settings), heap_(usage_, settings.large_segment) {
  if (upstream.total() >= kUnlimited) return;
  if (settings.memory_fraction < 1) {
    const double allowed = settings.memory_fraction * static_cast<double>(upstream.total());
    limit_ = static_cast<Bytes>(settings.rounds_fraction ? std::round(allowed) : allowed);
  } else if (settings.reject_early) {
    // Whatever its docs say, a fraction's own check comes first, and that one leads to a retry.
    rejection_limit_ = upstream.total();
  }
}

[[gnu::flatten]] Address CachingAllocator::allocate(const Request& request) {
  if (request.size == 0) return 0;
  const Bytes rounded = settings_.rounded(request.size);
  const std::uint64_t rejections = stats_.rejections;
  Block* block = choose(request, rounded);
  if (block == nullptr) {
    if (stats_.rejections == rejections) count_failure();
    return kOutOfMemory;
  }
  take(block, request, rounded);
  return block->address;
}

[[gnu::flatten]] bool CachingAllocator::allocate_if_cached_at(const Request& request,
                                                              Address address) {
  const Bytes rounded = settings_.rounded(request.size);
  Pool& pool = heap_.pool(request.pool, request.stream, rounded <= kSmallLimit);
  Block* block = best_fit(pool, rounded, expands(pool));
  if (block == nullptr || block->address != address) return false;
  take(block, request, rounded);
  return true;
}

Block* CachingAllocator::choose(const Request& request, Bytes rounded) {
  Pool& pool = heap_.pool(request.pool, request.stream, rounded <= kSmallLimit);
  if (settings_.collection_threshold > 0 && pool.is_collectable()) heap_.count_search();
  Block* block = best_fit(pool, rounded, expands(pool));
  return block != nullptr ? block : serve_miss(pool, rounded);
}

bool CachingAllocator::expands(const Pool& pool) const {
  return settings_.expandable && !pool.owner->traits.own_allocator;
}

Block* CachingAllocator::best_fit(Pool& pool, Bytes rounded, bool expanding) {
  Block* block = pool.free.first_from(rounded);
  while (block != nullptr && block->expandable) {
    Block* next = pool.free.after(block);
    if (expanding && (next == nullptr || reach(next) >= reach(block))) break;
    block = next;
  }
  if (block == nullptr || !settings_.may_serve(block->size, rounded)) return nullptr;
  if (settings_.tie_break == TieBreak::AddressOnly &&
      pool.free.last_below(block->size + 1)->origin != block->origin) {
    ++address_ties_;
  }
  return block;
}

Bytes CachingAllocator::share_of(const Pool& pool, Bytes room, Bytes rounded) const {
  if (room <= rounded || pool.owner->traits.no_split) return room;
  const Bytes rest = room - rounded;
  const bool splits = pool.small || expands(pool)
                          ? rest >= kSmallestBlock
                          : rest > kSmallLimit && rounded < settings_.max_split;
  return splits ? rounded : room;
}

void CachingAllocator::take(Block* block, const Request& request, Bytes rounded) {
  occupy(block, request, share_of(*block->pool, block->size, rounded));
}

void CachingAllocator::occupy(Block* block, const Request& request, Bytes size) {
  heap_.uncache(block);
  if (size < block->size) {
    heap_.cache(heap_.split(block, size));
    rank_as_new(block);
  }
  block->state = State::Live;
  block->requested = request.size;
  block->id = request.block;
  blocks_.set(request.block, block);

  const bool small = block->pool->small;
  stats_.allocation.add(small, 1);
  stats_.allocated_bytes.add(small, size);
  if (stats_.active_differs) {
    stats_.active.add(small, 1);
    stats_.active_bytes.add(small, size);
  }
  stats_.requested_bytes.add(small, request.size);
  if (size >= settings_.max_split) stats_.oversize_allocations.add(false, 1);
  settle_splits(*block->pool);
  usage_.requested += request.size;
  usage_.allocated += size;
  peaks_.observe(usage_);
}

[[gnu::flatten]] void CachingAllocator::free(BlockId id) {
  Block* block = blocks_.get(id);
  if (!is(block, State::Live)) return;
  end_allocation(*block);
  recycle(block);
}

void CachingAllocator::free_later(BlockId id) {
  Block* block = blocks_.get(id);
  if (!is(block, State::Live)) return;
  stats_.separate_active();
  end_allocation(*block);
  block->state = State::Awaiting;
  block->since = delayed_frees_++;
  awaiting_.add(block);
  usage_.awaiting_streams += block->size;
}

void CachingAllocator::complete(BlockId id) {
  Block* block = blocks_.get(id);
  if (!is(block, State::Awaiting)) return;
  Roster::remove(block);
  usage_.awaiting_streams -= block->size;
  recycle(block);
}

void CachingAllocator::end_allocation(const Block& block) {
  stats_.allocation.subtract(block.pool->small, 1);
  stats_.allocated_bytes.subtract(block.pool->small, block.size);
  if (block.size >= settings_.max_split) stats_.oversize_allocations.subtract(false, 1);
  usage_.requested -= block.requested;
  usage_.allocated -= block.size;
}

void CachingAllocator::recycle(Block* block) {
  const Pool& pool = *block->pool;
  if (stats_.active_differs) {
    stats_.active.subtract(pool.small, 1);
    stats_.active_bytes.subtract(pool.small, block->size);
  }
  stats_.requested_bytes.subtract(pool.small, block->requested);
  blocks_.set(block->id, nullptr);
  heap_.merge_and_cache(block);
  settle_splits(pool);
}

// PyTorch counts the net change of a whole call, not each merge along the way.
void CachingAllocator::settle_splits(const Pool& pool) {
  const SplitChange change = heap_.take_split_change();
  stats_.inactive_split.shift(pool.small, change.blocks);
  stats_.inactive_split_bytes.shift(pool.small, change.bytes);
}

std::uint64_t CachingAllocator::new_segment_rank() {
  return settings_.tie_break == TieBreak::AddressOnly ? 0 : next_rank_++;
}

void CachingAllocator::rank_as_new(Block* block) {
  if (settings_.tie_break == TieBreak::OldestBlock) block->rank = next_rank_++;
}

void CachingAllocator::describe_pool(PoolId pool, PoolTraits traits) {
  heap_.owner(pool).traits = traits;
  // PyTorch numbers MemPools apart from graphs, and keeps lenders in a table with Fibonacci
  // hashing.
  if (!capturing_) ++mem_pools_;
  if (traits.use_on_oom) lenders_.emplace(mem_pools_ * 0x9E3779B97F4A7C15U, pool);
}

void CachingAllocator::release_pool(PoolId pool, bool empty_it) {
  Owner& owner = heap_.owner(pool);
  const auto lender = std::find_if(lenders_.begin(), lenders_.end(),
                                   [&](const auto& each) { return each.second == pool; });
  if (lender != lenders_.end()) lenders_.erase(lender);
  if (empty_it) {
    ++stats_.syncs;
    release_all(owner.held);
  }
  heap_.stop_holding(owner);
}

}  // namespace allocsim::torch
