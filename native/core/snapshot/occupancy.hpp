// The recorded allocator's segments and blocks, kept up as its events are read. It is here that a
// recording which contradicts itself is caught.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/hashing.hpp"
#include "core/snapshot/ranges.hpp"
#include "core/snapshot/retries.hpp"
#include "core/snapshot/rewind.hpp"

namespace allocsim::snapshot {

class Occupancy {
 public:
  struct Range : Segment {
    std::size_t blocks = 0;  // Counted in ordinary segments only.
    StackId alloc_stack = kNoStack;
  };

  enum class State : std::uint8_t { Live, Awaiting, Gone };

  struct LiveBlock {
    Range* segment = nullptr;  // Null in an expandable one.
    Bytes requested = 0;
    BlockId id = 0;
    StreamId stream = 0;
    PoolId pool = kDefaultPool;
    StackId stack = kNoStack;
    std::uint32_t freed_at = 0;
    State state = State::Gone;
  };

  Occupancy(const Start& start, std::size_t recorded_pools);

  const LiveBlock& allocate(const Event& event);
  LiveBlock& tenant_to_free(const Event& event);
  void delay(LiveBlock& live_block, const Event& event);
  void evict(LiveBlock& live_block);
  AllocatorEvent grow(const Event& event);
  AllocatorEvent shrink(const Event& event);

  // Says which size class the memory that was just added belongs to.
  void classify(AllocatorEvent& growth, bool small);

  // Takes the id of an allocation that failed.
  BlockId skip_id() { return next_id_++; }

  const LiveBlock* tenant_at(Address address) const;
  Bytes reserved() const { return reserved_; }
  bool has_pending_frees() const { return awaiting_ > 0; }
  bool has_idle_segments() const { return idle_segments_ > 0; }

  // PyTorch may give a vanished pool's id to a new pool, which then has a PoolId of its own here.
  PoolId current_pool(PoolId recorded) const { return current_pools_[recorded]; }
  const std::vector<PoolId>& recorded_pools() const { return recorded_pools_; }

 private:
  void add(const Range& range);
  LiveBlock& move_in(Address address, Bytes requested, Range& range);
  static bool is_idle(const Range& range) {
    return !range.expandable && range.pool == kDefaultPool && range.blocks == 0;
  }

  Ranges<Range> ranges_;
  IntegerMap<LiveBlock> live_blocks_;
  std::vector<PoolId> current_pools_;
  std::vector<PoolId> recorded_pools_;
  IntegerMap<Bytes> pool_bytes_;
  Bytes reserved_ = 0;
  BlockId next_id_ = 0;
  std::size_t awaiting_ = 0;
  std::size_t idle_segments_ = 0;
};

}  // namespace allocsim::snapshot
