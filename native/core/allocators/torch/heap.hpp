// The caching allocator's blocks and pools, and the running totals of its free space.
// It holds no policy: CachingAllocator decides what to split, merge and release.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "core/allocators/torch/free_list.hpp"
#include "core/allocators/torch/roster.hpp"
#include "core/allocators/usage.hpp"
#include "core/hashing.hpp"

namespace allocsim::torch {

// The default pool, or a private one: all that goes under one PoolId.
struct Owner {
  PoolId id = kDefaultPool;
  PoolTraits traits;
  bool holds_cache = false;  // A private pool that is alive keeps its idle blocks to itself.
  Roster idle;
};

// The blocks that can serve one another's requests: one owner's, on one stream, small or large.
struct Pool {
  FreeList free;
  std::map<Address, Block*> unmapped;
  Owner* owner = nullptr;
  StreamId stream = 0;
  Bytes page = 0;  // Of its expandable segments.
  bool small = false;
};

struct SplitTotals {
  std::uint64_t blocks = 0;
  Bytes bytes = 0;
};

class Heap {
 public:
  Heap(Usage& usage, Bytes large_page) : usage_(usage), large_page_(large_page) {}

  Owner& owner(PoolId id);

  Pool& pool(PoolId owner_id, StreamId stream, bool small) {
    const std::uint64_t key = pair_key(owner_id, stream);
    if (recent_ == nullptr || key != recent_key_) select_pools(owner_id, stream);
    return (*recent_)[small ? 1 : 0];
  }

  // A new segment, as one block that is in no list yet.
  Block* add_segment(Pool& pool, Address address, Bytes size, std::uint64_t rank, bool expandable);

  // Leaves `size` to `block`, and returns the rest as a block above it. Neither is in a list.
  Block* split(Block* block, Bytes size) {
    Block* rest = create(*block->pool, block->address + size, block->size - size);
    rest->rank = block->rank;
    rest->origin = block->origin;
    rest->state = block->state;
    rest->expandable = block->expandable;
    rest->below = block;
    rest->above = block->above;
    if (rest->above != nullptr) rest->above->below = rest;
    block->above = rest;
    block->size = size;
    return rest;
  }

  // Grows a block over the one above it. Neither may be in a list.
  void absorb_above(Block* block) {
    Block* above = block->above;
    block->size += above->size;
    block->above = above->above;
    if (block->above != nullptr) block->above->below = block;
    destroy(above);
  }

  void destroy(Block* block) {
    if (by_address_) by_address_->erase({block->address, block});
    block->pool = nullptr;
    spare_.push_back(block);
  }

  // Puts a block into its pool's free list.
  void cache(Block* block) {
    block->state = State::Free;
    block->since = searches_;
    block->pool->free.insert(block);
    if (block->expandable) {
      block->idle = whole_pages(*block).second;
    } else if (block->is_whole_segment()) {
      block->idle = block->size;
    } else {
      block->idle = 0;
      SplitTotals& totals = split_totals(*block->pool);
      ++totals.blocks;
      totals.bytes += block->size;
    }
    if (block->idle > 0) note_idle(block);
  }

  void uncache(Block* block) {
    block->pool->free.erase(block);
    if (block->idle > 0) {
      forget_idle(block);
    } else if (!block->expandable) {
      SplitTotals& totals = split_totals(*block->pool);
      --totals.blocks;
      totals.bytes -= block->size;
    }
  }

  // Caches a block together with its free neighbours. The whole keeps the block's rank.
  Block* merge_and_cache(Block* block) {
    if (is(block->above, State::Free)) {
      uncache(block->above);
      absorb_above(block);
    }
    if (is(block->below, State::Free)) {
      const std::uint64_t rank = block->rank;
      block = block->below;
      uncache(block);
      absorb_above(block);
      block->rank = rank;
    }
    cache(block);
    return block;
  }

  // The address and size of the pages that lie wholly inside an expandable block.
  static std::pair<Address, Bytes> whole_pages(const Block& block) {
    const Bytes page = block.pool->page;
    if (block.size < page) return {block.address, 0};
    const Address first = block.origin + round_up(block.address - block.origin, page);
    return {first, round_down(block.end() - first, page)};
  }

  // Free blocks that empty_cache would hand back, wholly or in part.
  const Roster& releasable() const { return releasable_; }

  // From now on, a private pool's idle blocks are releasable.
  void stop_holding(Owner& owner);

  // Free blocks that share an ordinary segment with others.
  SplitTotals& split_totals(const Pool& pool) { return split_totals_[pool.small ? 1 : 0]; }

  // The clock by which garbage collection tells a block's age.
  void count_search() { ++searches_; }
  std::uint64_t age(const Block& block) const { return searches_ - block.since; }

  // The mapped block that covers an address, or null. The first call builds an index, which slows
  // every later split and merge until it is dropped.
  Block* block_at(Address address);
  void drop_index() { by_address_.reset(); }

 private:
  Block* create(Pool& pool, Address address, Bytes size) {
    Block* block = nullptr;
    if (spare_.empty()) {
      block = &blocks_.emplace_back();
    } else {
      block = spare_.back();
      spare_.pop_back();
    }
    block->pool = &pool;
    block->address = address;
    block->size = size;
    if (by_address_) by_address_->emplace(address, block);
    return block;
  }

  void note_idle(Block* block) {
    Owner& owner = *block->pool->owner;
    (owner.holds_cache ? owner.idle : releasable_).add(block);
    (owner.holds_cache ? usage_.held_by_pools : usage_.releasable) += block->idle;
  }

  void forget_idle(const Block* block) {
    Owner& owner = *block->pool->owner;
    (owner.holds_cache ? owner.idle : releasable_).remove(block);
    (owner.holds_cache ? usage_.held_by_pools : usage_.releasable) -= block->idle;
  }

  void select_pools(PoolId owner_id, StreamId stream);

  Usage& usage_;
  Bytes large_page_;
  IntegerMap<Owner> owners_;
  IntegerMap<std::array<Pool, 2>> pools_;
  std::array<Pool, 2>* recent_ = nullptr;
  std::uint64_t recent_key_ = 0;

  std::deque<Block> blocks_;
  std::vector<Block*> spare_;
  Roster releasable_;
  std::array<SplitTotals, 2> split_totals_;
  std::uint64_t searches_ = 0;
  std::optional<std::set<std::pair<Address, Block*>>> by_address_;
};

}  // namespace allocsim::torch
