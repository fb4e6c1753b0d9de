// The free blocks of one pool, in best-fit order.
//
// Blocks are sorted into bins, 32 for each power of two, and two levels of bitmaps find the next
// bin that isn't empty.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <memory>

#include "core/allocators/torch/bin.hpp"

namespace allocsim::torch {

class FreeList {
 public:
  void insert(Block* block) {
    const unsigned index = bin_of(block->size);
    auto& level = levels_[index / kBins];
    if (!level) level = std::make_unique<Level>();
    block->bin = static_cast<std::uint16_t>(index);
    level->bins[index % kBins].insert(block);
    level->filled |= bit(index % kBins);
    filled_ |= bit(index / kBins);
  }

  void erase(Block* block) {
    const unsigned index = block->bin;
    Level& level = *levels_[index / kBins];
    Bin& bin = level.bins[index % kBins];
    bin.erase(block);
    level.filled &= ~(std::uint64_t{bin.first() == nullptr} << (index % kBins));
    filled_ &= ~(std::uint64_t{level.filled == 0} << (index / kBins));
  }

  // The first block of at least `size`, or null.
  Block* first_from(Bytes size) const {
    const unsigned index = bin_of(size);
    Block* first = first_in_bins_from(index);
    if (first == nullptr || first->size >= size) return first;
    return after(bin_at(index).last_below(size));
  }

  // The last block of less than `size`, or null.
  Block* last_below(Bytes size) const {
    const unsigned index = bin_of(size);
    unsigned level = index / kBins;
    std::uint64_t bins = filled_in(level) & (bit(index % kBins) - 1);
    if ((filled_in(level) & bit(index % kBins)) != 0) {
      if (Block* last = bin_at(index).last_below(size)) return last;
    }
    if (bins == 0) {
      const std::uint64_t lower = filled_ & (bit(level) - 1);
      if (lower == 0) return nullptr;
      level = highest_bit(lower);
      bins = filled_in(level);
    }
    return levels_[level]->bins[highest_bit(bins)].last_below(size);
  }

  // The next block in order, or null.
  Block* after(const Block* block) const {
    return block->next_in_bin != nullptr ? block->next_in_bin : first_in_bins_from(block->bin + 1U);
  }

 private:
  static constexpr unsigned kBins = 32;

  struct Level {
    std::uint64_t filled = 0;
    std::array<Bin, kBins> bins{};
  };

  static constexpr std::uint64_t bit(unsigned index) { return std::uint64_t{1} << index; }

  // A double's exponent and five leading digits are just the level and the bin.
  static unsigned bin_of(Bytes size) {
    const auto real = static_cast<double>(static_cast<std::int64_t>(size));
    std::uint64_t bits = 0;
    std::memcpy(&bits, &real, sizeof bits);
    return static_cast<unsigned>(bits >> 47U) - (1023 * kBins);
  }

  const Bin& bin_at(unsigned index) const { return levels_[index / kBins]->bins[index % kBins]; }
  std::uint64_t filled_in(unsigned level) const {
    return levels_[level] ? levels_[level]->filled : 0;
  }

  Block* first_in_bins_from(unsigned index) const {
    unsigned level = index / kBins;
    std::uint64_t bins = filled_in(level) & -bit(index % kBins);
    if (bins == 0) {
      const std::uint64_t higher = filled_ & (~std::uint64_t{1} << level);
      if (higher == 0) return nullptr;
      level = lowest_bit(higher);
      bins = levels_[level]->filled;
    }
    return levels_[level]->bins[lowest_bit(bins)].first();
  }

  std::uint64_t filled_ = 0;
  std::array<std::unique_ptr<Level>, 64> levels_;
};

}  // namespace allocsim::torch
