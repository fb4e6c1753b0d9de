#include "core/driver/holes.hpp"

#include <algorithm>

#include "core/hashing.hpp"

namespace allocsim {

void Holes::add(Bytes offset, Bytes size) {
  if (const auto above = size_at_.find(offset + size); above != size_at_.end()) {
    size += above->second;
    remove(above->first);
  }
  if (auto below = size_at_.lower_bound(offset); below != size_at_.begin()) {
    --below;
    if (below->first + below->second == offset) {
      offset = below->first;
      size += below->second;
      remove(offset);
    }
  }
  insert(offset, size);
}

std::optional<Bytes> Holes::take(Bytes size) {
  const auto offset = placement_ == Placement::FirstFit ? first_fit(size) : best_fit(size);
  if (offset) {
    const Bytes rest = size_at_.at(*offset) - size;
    remove(*offset);
    if (rest > 0) insert(*offset + size, rest);
  }
  return offset;
}

void Holes::remove(Bytes offset) {
  const auto hole = size_at_.find(offset);
  if (hole == size_at_.end()) return;
  by_size_.erase({hole->second, offset});
  size_at_.erase(hole);
  auto [lower, rest] = cut_below(std::move(root_), offset);
  root_ = joined(std::move(lower), cut_below(std::move(rest), offset + 1).second);
}

void Holes::insert(Bytes offset, Bytes size) {
  size_at_.emplace(offset, size);
  by_size_.emplace(size, offset);
  auto node = std::make_unique<Node>(Node{offset, size, size, nullptr, nullptr});
  auto [lower, higher] = cut_below(std::move(root_), offset);
  root_ = joined(joined(std::move(lower), std::move(node)), std::move(higher));
}

std::optional<Bytes> Holes::first_fit(Bytes size) const {
  for (const Node* node = root_.get(); node != nullptr;) {
    if (node->lower && node->lower->largest >= size) {
      node = node->lower.get();
    } else if (node->size >= size) {
      return node->offset;
    } else {
      node = node->higher.get();
    }
  }
  return std::nullopt;
}

std::optional<Bytes> Holes::best_fit(Bytes size) const {
  const auto hole = by_size_.lower_bound({size, 0});
  if (hole == by_size_.end()) return std::nullopt;
  return hole->second;
}

Holes::Tree Holes::refreshed(Tree tree) {
  tree->largest = std::max({tree->size, tree->lower ? tree->lower->largest : 0,
                            tree->higher ? tree->higher->largest : 0});
  return tree;
}

Holes::Tree Holes::joined(Tree lower, Tree higher) {
  if (!lower) return higher;
  if (!higher) return lower;
  const SaltedHash priority;
  if (priority(lower->offset) > priority(higher->offset)) {
    lower->higher = joined(std::move(lower->higher), std::move(higher));
    return refreshed(std::move(lower));
  }
  higher->lower = joined(std::move(lower), std::move(higher->lower));
  return refreshed(std::move(higher));
}

std::pair<Holes::Tree, Holes::Tree> Holes::cut_below(Tree tree, Bytes offset) {
  if (!tree) return {};
  if (tree->offset < offset) {
    auto [lower, higher] = cut_below(std::move(tree->higher), offset);
    tree->higher = std::move(lower);
    return {refreshed(std::move(tree)), std::move(higher)};
  }
  auto [lower, higher] = cut_below(std::move(tree->lower), offset);
  tree->lower = std::move(higher);
  return {std::move(lower), refreshed(std::move(tree))};
}

}  // namespace allocsim
