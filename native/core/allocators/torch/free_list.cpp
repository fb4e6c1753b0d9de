#include "core/allocators/torch/free_list.hpp"

#include "core/hashing.hpp"

namespace allocsim::torch {
namespace {

// Drawn from where the node lies in our own memory, which a trace can't choose.
std::uint64_t priority(const Block* block) {
  return scramble(reinterpret_cast<std::uintptr_t>(block));
}

Block*& link_to(Block*& root, const Block* node) {
  if (node->parent == nullptr) return root;
  return node->parent->lesser == node ? node->parent->lesser : node->parent->greater;
}

// Rotates a node above its parent.
void lift(Block*& root, Block* node) {
  Block* parent = node->parent;
  link_to(root, parent) = node;
  node->parent = parent->parent;
  parent->parent = node;
  const bool was_lesser = parent->lesser == node;
  Block*& inner = was_lesser ? node->greater : node->lesser;
  (was_lesser ? parent->lesser : parent->greater) = inner;
  if (inner != nullptr) inner->parent = parent;
  inner = parent;
}

}  // namespace

void FreeList::insert_under(Block*& root, Block* block) {
  Block** link = &root;
  while (*link != nullptr) {
    block->parent = *link;
    link = precedes(block, *link) ? &(*link)->lesser : &(*link)->greater;
  }
  *link = block;
  const std::uint64_t own = priority(block);
  while (block->parent != nullptr && own > priority(block->parent)) lift(root, block);
}

void FreeList::erase_under(Block*& root, Block* block) {
  while (block->lesser != nullptr && block->greater != nullptr) {
    lift(root, priority(block->lesser) > priority(block->greater) ? block->lesser : block->greater);
  }
  Block* child = block->lesser != nullptr ? block->lesser : block->greater;
  link_to(root, block) = child;
  if (child != nullptr) child->parent = block->parent;
}

Block* FreeList::after(const Block* block) const {
  if (block->greater != nullptr) return least(block->greater);
  const Block* node = block;
  while (node->parent != nullptr && node->parent->greater == node) node = node->parent;
  return node->parent != nullptr ? node->parent : first_above(block->bin);
}

Block* FreeList::last_below(Bytes size) const {
  const unsigned bin = bin_of(size);
  Block* found = nullptr;
  for (Block* node = root_of(bin); node != nullptr;) {
    if (node->size < size) found = node;
    node = node->size < size ? node->greater : node->lesser;
  }
  return found != nullptr ? found : last_under(bin);
}

Block* FreeList::last_under(unsigned bin) const {
  unsigned level = bin / kBins;
  std::uint64_t bins = levels_[level] ? levels_[level]->filled & (bit(bin % kBins) - 1) : 0;
  if (bins == 0) {
    const std::uint64_t lower = filled_ & (bit(level) - 1);
    if (lower == 0) return nullptr;
    level = highest_bit(lower);
    bins = levels_[level]->filled;
  }
  Block* node = levels_[level]->roots[highest_bit(bins)];
  while (node->greater != nullptr) node = node->greater;
  return node;
}

}  // namespace allocsim::torch
