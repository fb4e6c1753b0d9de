// The caching allocator's blocks and pools, and the running totals of its free space.
// It holds no policy: CachingAllocator decides what to split, merge and release.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <utility>
#include <vector>

#include "core/allocators/allocator.hpp"
#include "core/allocators/torch/free_list.hpp"
#include "core/allocators/torch/intrusive_list.hpp"
#include "core/allocators/usage.hpp"
#include "core/hashing.hpp"

namespace allocsim::torch {

// The default pool, or a private one: all that goes under one PoolId.
struct MemPool {
  PoolId id = kDefaultPool;
  PoolTraits traits;
  IntrusiveList held;  // A private pool keeps its idle blocks to itself while it lives.

  // Where its idle blocks are listed and counted: as held, or as releasable.
  IntrusiveList* idle_list = nullptr;
  Bytes* idle_bytes = nullptr;
};

// The blocks that can serve one another's requests: one owner's, on one stream, small or large.
struct BlockPool {
  FreeList free;
  std::map<Address, Block*> unmapped;
  MemPool* mempool = nullptr;
  StreamId stream = 0;
  Bytes page = 0;  // Of its expandable segments.
  bool small = false;

  // Whether garbage collection looks here.
  bool is_collectable() const { return !small && mempool->id == kDefaultPool; }
};

// A change in the free blocks that share an ordinary segment with others.
struct SplitChange {
  std::int64_t blocks = 0;
  std::int64_t bytes = 0;
};

class Heap {
 public:
  Heap(Usage& usage, Bytes large_page) : usage_(usage), large_page_(large_page) {}

  MemPool& mempool(PoolId id);

  BlockPool& get_pool(PoolId mempool_id, StreamId stream, bool small) {
    const std::uint64_t key = pair_key(mempool_id, stream);
    if (recent_ == nullptr || key != recent_key_) select_pools(mempool_id, stream);
    return (*recent_)[small ? 1 : 0];
  }

  // A new segment, as one block that is in no list yet.
  Block* add_segment(BlockPool& pool, Address address, Bytes size, std::uint64_t serial,
                     bool expandable);

  // Leaves `size` to `block`, and returns the rest as a block above it. Neither is in a list.
  Block* split(Block* block, Bytes size) {
    Block* rest = create(*block->pool, block->address + size, block->size - size);
    rest->serial = block->serial;
    rest->origin = block->origin;
    rest->state = block->state;
    rest->expandable = block->expandable;
    rest->prev = block;
    rest->next = block->next;
    if (rest->next != nullptr) rest->next->prev = rest;
    block->next = rest;
    block->size = size;
    return rest;
  }

  // Grows a block over the one above it. Neither may be in a list.
  void merge_with_next(Block* block) {
    Block* next = block->next;
    block->size += next->size;
    block->next = next->next;
    if (block->next != nullptr) block->next->prev = block;
    destroy(next);
  }

  void destroy(Block* block) {
    if (by_address_) remove_from_index(block);
    block->pool = nullptr;
    block->next = std::exchange(spare_, block);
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
      ++split_change_.blocks;
      split_change_.bytes += static_cast<std::int64_t>(block->size);
    }
    if (block->idle > 0) note_idle(block);
  }

  void uncache(Block* block) {
    block->pool->free.erase(block);
    if (block->idle > 0) {
      forget_idle(block);
    } else if (!block->expandable) {
      --split_change_.blocks;
      split_change_.bytes -= static_cast<std::int64_t>(block->size);
    }
  }

  // Caches a block together with its free neighbours. The whole keeps the block's serial.
  Block* merge_and_cache(Block* block) {
    if (is(block->next, State::Free)) {
      uncache(block->next);
      merge_with_next(block);
    }
    if (is(block->prev, State::Free)) {
      const std::uint64_t serial = block->serial;
      block = block->prev;
      uncache(block);
      merge_with_next(block);
      block->serial = serial;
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
  const IntrusiveList& collectable() const { return collectable_; }
  const IntrusiveList& other_releasable() const { return releasable_; }

  // From now on, a private pool's idle blocks are releasable.
  void stop_holding(MemPool& mempool);

  // Returns the change since the last call, and resets it.
  SplitChange take_split_change() { return std::exchange(split_change_, {}); }

  // Advances the clock by which garbage collection measures a block's age.
  void count_search() { ++searches_; }
  std::uint64_t age(const Block& block) const { return searches_ - block.since; }

  // The mapped block that covers an address, or null. The first call builds an index, which slows
  // every later split and merge until it is dropped.
  Block* block_at(Address address);
  void drop_index() { by_address_.reset(); }

  std::vector<BlockInfo> layout() const;

 private:
  using Index = std::set<std::pair<Address, Block*>>;

  Block* create(BlockPool& pool, Address address, Bytes size) {
    if (spare_ == nullptr) add_spares();
    Block* block = std::exchange(spare_, spare_->next);
    block->pool = &pool;
    block->address = address;
    block->size = size;
    if (by_address_) add_to_index(block);
    return block;
  }

  void note_idle(Block* block) {
    const MemPool& mempool = *block->pool->mempool;
    (block->pool->is_collectable() ? collectable_ : *mempool.idle_list).add(block);
    *mempool.idle_bytes += block->idle;
  }

  static void forget_idle(const Block* block) {
    IntrusiveList::remove(block);
    *block->pool->mempool->idle_bytes -= block->idle;
  }

  void add_spares();
  void add_to_index(Block* block);
  void remove_from_index(Block* block);
  void select_pools(PoolId mempool_id, StreamId stream);

  Usage& usage_;
  Bytes large_page_;
  IntegerMap<MemPool> mempools_;
  IntegerMap<std::array<BlockPool, 2>> pools_;
  std::array<BlockPool, 2>* recent_ = nullptr;
  std::uint64_t recent_key_ = 0;

  std::vector<std::vector<Block>> slabs_;
  Block* spare_ = nullptr;  // Unused blocks, linked through `next`.
  IntrusiveList collectable_;
  IntrusiveList releasable_;
  SplitChange split_change_;
  std::uint64_t searches_ = 0;
  std::unique_ptr<Index> by_address_;
};

}  // namespace allocsim::torch
