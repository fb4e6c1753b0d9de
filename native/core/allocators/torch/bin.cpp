#include "core/allocators/torch/bin.hpp"

#include <iterator>

namespace allocsim::torch {
namespace {

constexpr int kStepsFromFinger = 8;
constexpr int kStepsBetweenSignposts = 16;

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
  return walk_from_signpost(key);
}

Block* Bin::walk_from_signpost(const Block& key) const {
  if (!signposts_) signposts_ = std::make_unique<std::set<Block*, Order>>();
  const auto next_signpost = signposts_->lower_bound(&key);
  Block* block = next_signpost == signposts_->begin() ? first_ : *std::prev(next_signpost);
  for (int step = 1; block->next_in_bin != nullptr && precedes(block->next_in_bin, &key); ++step) {
    block = block->next_in_bin;
    if (step % kStepsBetweenSignposts == 0) {
      block->is_signpost = true;
      signposts_->insert(next_signpost, block);
    }
  }
  return block;
}

void Bin::remove_signpost(Block* block) {
  signposts_->erase(block);
  block->is_signpost = false;
}

}  // namespace allocsim::torch
