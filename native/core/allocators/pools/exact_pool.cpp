#include "core/allocators/pools/exact_pool.hpp"

namespace allocsim {

Address ExactPool::allocate(const Request& request) {
  if (request.size == 0) return 0;
  const Bytes size = round_up(request.size, alignment_);
  auto address = place(size, request.stream);
  if (!address) {
    ++counts_.retries;
    empty_cache();
    address = place(size, request.stream);
  }
  if (!address) {
    ++counts_.ooms;
    return kOutOfMemory;
  }
  blocks_.set(request.block, {*address, request.size, request.stream, true});
  usage_.requested += request.size;
  usage_.allocated += size;
  settle();
  return *address;
}

void ExactPool::free(BlockId id) {
  if (retire(id)) recycle(id);
}

void ExactPool::free_later(BlockId id) {
  if (retire(id)) awaiting_.insert(id);
}

void ExactPool::complete(BlockId id) {
  if (awaiting_.erase(id) > 0) recycle(id);
}

void ExactPool::synchronize() {
  while (!awaiting_.empty()) complete(*awaiting_.begin());
}

void ExactPool::empty_cache() {
  synchronize();
  release_idle();
  settle();
}

bool ExactPool::retire(BlockId id) {
  Held block = blocks_.get(id);
  if (!block.in_use) return false;
  block.in_use = false;
  blocks_.set(id, block);
  const Bytes size = round_up(block.requested, alignment_);
  usage_.requested -= block.requested;
  usage_.allocated -= size;
  usage_.awaiting_streams += size;
  return true;
}

void ExactPool::recycle(BlockId id) {
  const Held block = blocks_.get(id);
  const Bytes size = round_up(block.requested, alignment_);
  usage_.awaiting_streams -= size;
  take_back(block.address, size, block.stream);
}

std::vector<BlockInfo> ExactPool::blocks_in_use() const {
  std::vector<BlockInfo> infos;
  for (BlockId id = 0; id < blocks_.end(); ++id) {
    const Held held = blocks_.get(id);
    if (held.requested == 0 || (!held.in_use && awaiting_.count(id) == 0)) continue;
    BlockInfo& info = infos.emplace_back();
    info.address = held.address;
    info.size = round_up(held.requested, alignment_);
    info.block = id;
    info.stream = held.stream;
    info.use = held.in_use ? Use::Live : Use::Awaiting;
  }
  return infos;
}

void ExactPool::settle() {
  usage_.committed = upstream_.committed();
  peaks_.observe(usage_);
}

}  // namespace allocsim
