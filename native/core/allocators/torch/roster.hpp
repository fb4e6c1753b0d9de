#pragma once

#include <algorithm>
#include <vector>

#include "core/allocators/torch/block.hpp"

namespace allocsim::torch {

// An unordered set of blocks with constant-time changes. A block is in at most one.
class Roster {
 public:
  Roster() = default;
  Roster(const Roster&) = delete;
  Roster& operator=(const Roster&) = delete;

  void add(Block* block) {
    block->next_in_roster = first_;
    block->link_in_roster = &first_;
    if (first_ != nullptr) first_->link_in_roster = &block->next_in_roster;
    first_ = block;
  }

  static void remove(const Block* block) {
    Block* next = block->next_in_roster;
    *block->link_in_roster = next;
    if (next != nullptr) next->link_in_roster = block->link_in_roster;
  }

  // A copy, so that the caller may change the roster as it goes.
  template <class Order>
  std::vector<Block*> sorted(Order order) const {
    std::vector<Block*> blocks;
    for (Block* block = first_; block != nullptr; block = block->next_in_roster) {
      blocks.push_back(block);
    }
    std::sort(blocks.begin(), blocks.end(), order);
    return blocks;
  }

 private:
  Block* first_ = nullptr;
};

}  // namespace allocsim::torch
