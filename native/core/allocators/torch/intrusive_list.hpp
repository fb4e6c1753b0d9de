#pragma once

#include <algorithm>
#include <vector>

#include "core/allocators/torch/block.hpp"

namespace allocsim::torch {

// An unordered set of blocks with constant-time changes. A block is in at most one.
class IntrusiveList {
 public:
  IntrusiveList() = default;
  IntrusiveList(const IntrusiveList&) = delete;
  IntrusiveList& operator=(const IntrusiveList&) = delete;

  void add(Block* block) {
    block->next_in_list = first_;
    block->link_in_list = &first_;
    if (first_ != nullptr) first_->link_in_list = &block->next_in_list;
    first_ = block;
  }

  static void remove(const Block* block) {
    Block* next = block->next_in_list;
    *block->link_in_list = next;
    if (next != nullptr) next->link_in_list = block->link_in_list;
  }

  // A copy, so that the caller may change the list as it goes.
  template <class Order>
  std::vector<Block*> sorted(Order order) const {
    std::vector<Block*> blocks;
    for (Block* block = first_; block != nullptr; block = block->next_in_list) {
      blocks.push_back(block);
    }
    std::sort(blocks.begin(), blocks.end(), order);
    return blocks;
  }

 private:
  Block* first_ = nullptr;
};

}  // namespace allocsim::torch
