// Free blocks of about one size, as a sorted list.
//
// A program frees its tensors in much the order in which it made them, or the reverse, so a block
// nearly always belongs at the front or close to the last one added. When a walk proves long, it
// leaves shortcuts in a search tree, which keeps thousands of equal blocks cheap too.
#pragma once

#include <memory>
#include <set>

#include "core/allocators/torch/block.hpp"

namespace allocsim::torch {

class Bin {
 public:
  Block* first() const { return first_; }

  void insert(Block* block) {
    Block* prev_in_bin =
        first_ == nullptr || precedes(block, first_) ? nullptr : last_before(*block);
    Block*& link = prev_in_bin != nullptr ? prev_in_bin->next_in_bin : first_;
    block->prev_in_bin = prev_in_bin;
    block->next_in_bin = link;
    if (link != nullptr) link->prev_in_bin = block;
    link = finger_ = block;
  }

  void erase(Block* block) {
    if (block->is_shortcut) remove_shortcut(block);
    (block->prev_in_bin != nullptr ? block->prev_in_bin->next_in_bin : first_) = block->next_in_bin;
    if (block->next_in_bin != nullptr) block->next_in_bin->prev_in_bin = block->prev_in_bin;
    if (finger_ == block) finger_ = first_;
  }

  // The last block of less than `size`, or null. The bin must not be empty.
  Block* last_below(Bytes size) const;

 private:
  struct Order {
    using is_transparent = void;
    bool operator()(const Block* a, const Block* b) const { return precedes(a, b); }
  };

  // The last block that sorts before `key`. `first_` must be such a block.
  Block* last_before(const Block& key) const;
  Block* walk_from_shortcut(const Block& key) const;
  void remove_shortcut(Block* block);

  Block* first_ = nullptr;
  Block* finger_ = nullptr;
  mutable std::unique_ptr<std::set<Block*, Order>> shortcuts_;
};

}  // namespace allocsim::torch
