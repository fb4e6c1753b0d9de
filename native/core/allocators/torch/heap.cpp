#include "core/allocators/torch/heap.hpp"

#include <algorithm>

#include "core/allocators/torch/settings.hpp"
#include "core/errors.hpp"

namespace allocsim::torch {

MemPool& Heap::mempool(PoolId id) {
  const auto [entry, is_new] = mempools_.try_emplace(id);
  MemPool& found = entry->second;
  if (is_new) {
    found.id = id;
    found.idle_list = &found.held;
    found.idle_bytes = &usage_.held_by_pools;
    if (id == kDefaultPool) stop_holding(found);
  }
  return found;
}

void Heap::select_pools(PoolId mempool_id, StreamId stream) {
  recent_key_ = pair_key(mempool_id, stream);
  const auto [entry, is_new] = pools_.try_emplace(recent_key_);
  recent_ = &entry->second;
  if (!is_new) return;
  // Each pair takes a few KiB, however little of a file it took to name it.
  constexpr std::size_t kMostPairs = 20'000;
  if (pools_.size() > kMostPairs) {
    pools_.erase(entry);
    recent_ = nullptr;
    reject("more than ", kMostPairs,
           " streams, or pairs of a stream and a pool, is past the limit");
  }
  auto& [large, small] = entry->second;
  large.mempool = small.mempool = &mempool(mempool_id);
  large.stream = small.stream = stream;
  large.page = large_page_;
  small.page = kSmallBuffer;
  small.small = true;
}

void Heap::add_spares() {
  constexpr std::size_t kSlab = 256;
  for (Block& block : slabs_.emplace_back(kSlab)) block.next = std::exchange(spare_, &block);
}

void Heap::add_to_index(Block* block) { by_address_->emplace(block->address, block); }

void Heap::remove_from_index(Block* block) { by_address_->erase({block->address, block}); }

Block* Heap::add_segment(BlockPool& pool, Address address, Bytes size, std::uint64_t serial,
                         bool expandable) {
  Block* block = create(pool, address, size);
  block->serial = serial;
  block->origin = address;
  block->prev = block->next = nullptr;
  block->expandable = expandable;
  block->state = expandable ? State::Unmapped : State::Free;
  return block;
}

void Heap::stop_holding(MemPool& mempool) {
  const std::vector<Block*> idle = mempool.held.sorted(precedes);
  for (const Block* block : idle) forget_idle(block);
  mempool.idle_list = &releasable_;
  mempool.idle_bytes = &usage_.releasable;
  for (Block* block : idle) note_idle(block);
}

std::vector<BlockInfo> Heap::layout() const {
  std::vector<const Block*> blocks;
  for (const auto& slab : slabs_) {
    for (const Block& block : slab) {
      if (block.pool != nullptr && block.state != State::Unmapped) blocks.push_back(&block);
    }
  }
  std::sort(blocks.begin(), blocks.end(),
            [](const Block* a, const Block* b) { return a->address < b->address; });

  std::vector<BlockInfo> infos;
  for (const Block* block : blocks) {
    const BlockPool& pool = *block->pool;
    const bool goes_on =
        !infos.empty() && block->prev != nullptr && !is(block->prev, State::Unmapped);
    BlockInfo info;
    info.address = block->address;
    info.segment = goes_on ? infos.back().segment : block->address;
    info.size = block->size;
    if (block->state == State::Free) {
      info.releasable = block->idle;
    } else {
      info.block = block->id;
      info.use = block->state == State::Live ? Use::Live : Use::Awaiting;
    }
    info.stream = pool.stream;
    info.pool = pool.mempool->id;
    info.is_held = pool.mempool->idle_list == &pool.mempool->held;
    info.small = pool.small;
    info.expandable = block->expandable;
    infos.push_back(info);
  }
  return infos;
}

Block* Heap::block_at(Address address) {
  if (!by_address_) {
    by_address_ = std::make_unique<Index>();
    for (auto& slab : slabs_) {
      for (Block& block : slab) {
        if (block.pool != nullptr) add_to_index(&block);
      }
    }
  }
  // Unmapped blocks may overlap others, since a recording doesn't say where they end.
  for (auto entry = by_address_->lower_bound({address + 1, nullptr});
       entry != by_address_->begin();) {
    Block* block = (--entry)->second;
    if (block->state != State::Unmapped) return address < block->end() ? block : nullptr;
  }
  return nullptr;
}

}  // namespace allocsim::torch
