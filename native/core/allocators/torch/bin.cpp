#include "core/allocators/torch/bin.hpp"

#include <iterator>

namespace allocsim::torch {
namespace {

constexpr int kStepsFromFinger = 8;
constexpr int kStepsBetweenShortcuts = 16;

}  // namespace

Block* Bin::last_below(Bytes size) const {
  Block key;
  key.size = size;
  return first_->size < size ? last_before(key) : nullptr;
}

Block* Bin::last_before(const Block& key) const {
  Block* block = finger_;
  if (precedes(block, &key)) {
    for (int step = 0; step < kStepsFromFinger; ++step, block = block->next_in_bin) {
      if (block->next_in_bin == nullptr || !precedes(block->next_in_bin, &key)) return block;
    }
  } else {
    for (int step = 0; step < kStepsFromFinger; ++step) {
      block = block->prev_in_bin;
      if (precedes(block, &key)) return block;
    }
  }
  return walk_from_shortcut(key);
}

Block* Bin::walk_from_shortcut(const Block& key) const {
  if (!shortcuts_) shortcuts_ = std::make_unique<std::set<Block*, Order>>();
  const auto next_shortcut = shortcuts_->lower_bound(&key);
  Block* block = next_shortcut == shortcuts_->begin() ? first_ : *std::prev(next_shortcut);
  for (int step = 1; block->next_in_bin != nullptr && precedes(block->next_in_bin, &key); ++step) {
    block = block->next_in_bin;
    if (step % kStepsBetweenShortcuts == 0) {
      block->is_shortcut = true;
      shortcuts_->insert(next_shortcut, block);
    }
  }
  return block;
}

void Bin::remove_shortcut(Block* block) {
  shortcuts_->erase(block);
  block->is_shortcut = false;
}

}  // namespace allocsim::torch
