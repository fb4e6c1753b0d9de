#include <iterator>
#include <set>

#include "core/allocators/torch/caching_allocator.hpp"
#include "random_rules.hpp"

namespace allocsim {
namespace {

using torch::Block;
using Reference = std::set<const Block*, decltype(&torch::precedes)>;

void compare_searches(const torch::FreeList& list, const Reference& reference, Bytes size) {
  Block key;
  key.size = size;
  const auto first = reference.lower_bound(&key);
  CHECK(list.first_from(size) == (first == reference.end() ? nullptr : *first));
  CHECK(list.last_below(size) == (first == reference.begin() ? nullptr : *std::prev(first)));
  if (first == reference.end()) return;
  CHECK(list.after(*first) == (std::next(first) == reference.end() ? nullptr : *std::next(first)));
}

void check_totals(const Usage& usage, Bytes capacity) {
  const Bytes named =
      usage.allocated + usage.awaiting_streams + usage.held_by_pools + usage.releasable;
  CHECK(usage.requested <= usage.allocated && named <= usage.reserved);
  CHECK(usage.reserved == usage.committed && usage.committed <= capacity);
}

}  // namespace

void test_free_list(Dice& dice) {
  // Narrow sizes crowd a few bins, and so exercise the signposts.
  const bool crowded = dice.one_in(2);
  const auto size = [&] { return crowded ? (1 << 20) + (dice.below(4) << 14) : dice.size(50); };
  std::vector<Block> blocks(1500);
  torch::FreeList list;
  Reference reference(&torch::precedes);
  for (int step = 0; step < 6000; ++step) {
    const std::size_t index = dice.below(blocks.size());
    Block& block = blocks[index];
    if (reference.erase(&block) > 0) {
      list.erase(&block);
    } else {
      block.size = size();
      block.serial = dice.below(20);
      block.address = index + 1;
      list.insert(&block);
      reference.insert(&block);
    }
    compare_searches(list, reference, size() + dice.below(2));
  }
}

void test_caching_allocator(Dice& dice) {
  constexpr PoolId kPools = 3;
  const Bytes capacity = (200 + (2 * dice.below(400))) * kMiB;
  Driver driver({modern_rules(), capacity, capacity});
  torch::CachingAllocator allocator(driver, random_settings(dice));
  allocator.describe_pool(1, {dice.one_in(2), dice.one_in(2), dice.one_in(2)});
  BlockId blocks = 0;
  for (int step = 0; step < 1500; ++step) {
    Request request;
    // Any call at any time, on any block: none may upset the model.
    request.op = static_cast<Op>(dice.one_in(10) ? dice.below(11) : dice.below(5));
    request.pool = dice.one_in(4) ? static_cast<PoolId>(dice.below(kPools)) : kDefaultPool;
    request.stream = static_cast<StreamId>(dice.below(2));
    request.size = dice.size(28);
    const bool allocates = request.op == Op::Alloc || request.op == Op::Attempt;
    request.block = allocates ? blocks++ : static_cast<BlockId>(dice.below(blocks + 1));
    perform(allocator, request);
    check_totals(allocator.usage(), capacity);
  }
  for (BlockId block = 0; block < blocks; ++block) allocator.free(block);
  for (PoolId pool = 1; pool < kPools; ++pool) allocator.release_pool(pool, false);
  allocator.set_capturing(false);
  allocator.empty_cache();
  CHECK(driver.committed() == 0);
  for (const auto& [name, value] : allocator.counters()) {
    CHECK(name.find(".current") == std::string::npos || value == 0);
  }
}

}  // namespace allocsim
