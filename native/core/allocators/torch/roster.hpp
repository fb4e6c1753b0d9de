#pragma once

#include <algorithm>
#include <vector>

#include "core/allocators/torch/block.hpp"

namespace allocsim::torch {

// An unordered set of blocks with constant-time changes. A block is in at most one.
class Roster {
 public:
  void add(Block* block) {
    block->slot = static_cast<std::uint32_t>(blocks_.size());
    blocks_.push_back(block);
  }

  void remove(const Block* block) {
    blocks_.back()->slot = block->slot;
    blocks_[block->slot] = blocks_.back();
    blocks_.pop_back();
  }

  // A copy, so that the caller may change the roster as it goes.
  template <class Order>
  std::vector<Block*> sorted(Order order) const {
    std::vector<Block*> copy = blocks_;
    std::sort(copy.begin(), copy.end(), order);
    return copy;
  }

 private:
  std::vector<Block*> blocks_;
};

}  // namespace allocsim::torch
