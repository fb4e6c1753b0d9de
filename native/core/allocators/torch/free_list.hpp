// The free blocks of one pool, in best-fit order.
//
// Blocks are sorted into bins, 32 for each power of two, and two levels of bitmaps find the next
// bin that isn't empty. Most bins hold one block, so most operations take constant time. Each bin
// is a treap, which keeps them logarithmic when thousands of blocks share a size.
#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "core/allocators/torch/block.hpp"

namespace allocsim::torch {

class FreeList {
 public:
  void insert(Block* block) {
    const unsigned bin = bin_of(block->size);
    block->bin = static_cast<std::uint16_t>(bin);
    block->parent = block->lesser = block->greater = nullptr;
    auto& level = levels_[bin / kBins];
    if (!level) level = std::make_unique<Level>();
    Block*& root = level->roots[bin % kBins];
    if (root != nullptr) {
      insert_under(root, block);
      return;
    }
    root = block;
    level->filled |= bit(bin % kBins);
    filled_ |= bit(bin / kBins);
  }

  void erase(Block* block) {
    Level& level = *levels_[block->bin / kBins];
    Block*& root = level.roots[block->bin % kBins];
    if (root != block || block->lesser != nullptr || block->greater != nullptr) {
      erase_under(root, block);
      return;
    }
    root = nullptr;
    level.filled &= ~bit(block->bin % kBins);
    if (level.filled == 0) filled_ &= ~bit(block->bin / kBins);
  }

  // The first block of at least `size`, or null.
  Block* first_from(Bytes size) const {
    const unsigned bin = bin_of(size);
    Block* found = nullptr;
    for (Block* node = root_of(bin); node != nullptr;) {
      if (node->size >= size) found = node;
      node = node->size >= size ? node->lesser : node->greater;
    }
    return found != nullptr ? found : first_above(bin);
  }

  // The last block of less than `size`, or null.
  Block* last_below(Bytes size) const;

  // The next block in order, or null.
  Block* after(const Block* block) const;

 private:
  static constexpr unsigned kBinBits = 5;
  static constexpr unsigned kBins = 1U << kBinBits;

  struct Level {
    std::uint64_t filled = 0;
    std::array<Block*, kBins> roots{};
  };

  static constexpr std::uint64_t bit(unsigned index) { return std::uint64_t{1} << index; }
  static constexpr std::uint64_t bits_above(unsigned index) { return ~std::uint64_t{1} << index; }

  static unsigned bin_of(Bytes size) {
    const unsigned shift = highest_bit(size | kBins) - kBinBits;
    return (shift * kBins) + static_cast<unsigned>(size >> shift);
  }

  static Block* least(Block* node) {
    while (node->lesser != nullptr) node = node->lesser;
    return node;
  }

  Block* root_of(unsigned bin) const {
    const auto& level = levels_[bin / kBins];
    return level ? level->roots[bin % kBins] : nullptr;
  }

  Block* first_above(unsigned bin) const {
    unsigned level = bin / kBins;
    std::uint64_t bins = levels_[level] ? levels_[level]->filled & bits_above(bin % kBins) : 0;
    if (bins == 0) {
      const std::uint64_t higher = filled_ & bits_above(level);
      if (higher == 0) return nullptr;
      level = lowest_bit(higher);
      bins = levels_[level]->filled;
    }
    return least(levels_[level]->roots[lowest_bit(bins)]);
  }

  Block* last_under(unsigned bin) const;
  static void insert_under(Block*& root, Block* block);
  static void erase_under(Block*& root, Block* block);

  std::uint64_t filled_ = 0;
  std::array<std::unique_ptr<Level>, 65 - kBinBits> levels_;
};

}  // namespace allocsim::torch
