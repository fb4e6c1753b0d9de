// PyTorch's native caching allocator. docs/model.md states the rules.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "core/allocators/allocator.hpp"
#include "core/allocators/block_table.hpp"
#include "core/allocators/torch/heap.hpp"
#include "core/allocators/torch/settings.hpp"
#include "core/allocators/torch/stats.hpp"
#include "core/driver/upstream.hpp"

namespace allocsim::torch {

// Each upstream call comes before the change that it stands for, so an upstream may throw.
class CachingAllocator final : public Allocator {
 public:
  CachingAllocator(Upstream& upstream, const Settings& settings);

  Address allocate(const Request& request) override;
  void free(BlockId id) override;
  void free_later(BlockId id) override;
  void complete(BlockId id) override;
  void empty_cache() override;
  void set_capturing(bool capturing) override { capturing_ = capturing; }
  void describe_pool(PoolId pool, PoolTraits traits) override;
  void release_pool(PoolId pool, bool empty_it) override;
  Counters counters() const override { return stats_.named(); }
  std::vector<Piece> layout() const override { return heap_.layout(); }
  std::uint64_t address_ties() const override { return address_ties_; }

  // An allocation in its two halves, for a caller that wants to see the choice before it is made.
  // `choose` may go to the driver, and returns a free block, or null when memory has run out.
  Block* choose(const Request& request, Bytes rounded);
  void take(Block* block, const Request& request, Bytes rounded);
  bool allocate_if_cached_at(const Request& request, Address address);
  void count_failure() { ++stats_.ooms; }

  const Settings& settings() const { return settings_; }
  Block* block(BlockId id) const { return blocks_.get(id); }

  // How much of `room` free bytes a request is given.
  Bytes share_of(const Pool& pool, Bytes room, Bytes rounded) const;

  // How many addresses each expandable segment reserves.
  Bytes reservation_size(const Pool& pool) const;

 private:
  // Puts the allocator into states that it did not choose itself.
  friend class Editor;

  // caching_allocator.cpp: the common path.
  bool expands(const Pool& pool) const;
  Block* best_fit(Pool& pool, Bytes rounded, bool expanding);
  void occupy(Block* block, const Request& request, Bytes size);
  void end_allocation(const Block& block);
  void recycle(Block* block);
  void settle_splits(const Pool& pool);
  std::uint64_t new_segment_rank();
  void rank_as_new(Block* block);

  // segments.cpp: what happens after a miss.
  Block* serve_miss(Pool& pool, Bytes rounded);
  Block* grow(Pool& pool, Bytes rounded);
  Block* borrow(const Pool& pool, Bytes rounded);
  Block* add_segment(Pool& pool, Address address, Bytes size, std::uint64_t rank);
  void release(Block* block);
  void drop_segment(Block* block);
  void release_all(const Roster& idle);
  bool release_oversize(Pool& pool, Bytes rounded);
  void collect_garbage();
  void finish_delayed_frees();
  void count_growth(const Pool& pool, Bytes size);
  void count_release(const Pool& pool, Bytes size);

  // expandable.cpp
  Block* expand(Pool& pool, Bytes rounded);
  Block* add_reservation(Pool& pool, Address address, std::uint64_t rank);
  Block* map_pages(Block* hole, Bytes size);
  Block* mark_mapped(Block* hole, Bytes size);
  void mark_unmapped(Block* block, Address address, Bytes size);

  Upstream& upstream_;
  Settings settings_;
  Bytes limit_ = kUnlimited;            // What the memory fraction allows.
  Bytes rejection_limit_ = kUnlimited;  // Past it a request fails at once, with no retry.
  Heap heap_;
  BlockTable<Block*> blocks_;
  Roster awaiting_;
  std::uint64_t mem_pools_ = 0;
  std::multimap<std::uint64_t, PoolId> lenders_;  // The pools made with use_on_oom.
  Stats stats_;
  std::uint64_t next_rank_ = 1;
  std::uint64_t delayed_frees_ = 0;
  std::uint64_t address_ties_ = 0;
  bool capturing_ = false;
};

}  // namespace allocsim::torch
