#include "core/driver/first_fit.hpp"

#include <algorithm>

#include "core/hashing.hpp"

namespace allocsim {

void FirstFitIndex::insert(Key key, Bytes size) {
  auto node = std::make_unique<Node>(Node{key, size, size, nullptr, nullptr});
  auto [lower, higher] = cut_below(std::move(root_), key);
  root_ = joined(joined(std::move(lower), std::move(node)), std::move(higher));
}

void FirstFitIndex::erase(Key key) {
  auto [lower, rest] = cut_below(std::move(root_), key);
  root_ = joined(std::move(lower), cut_below(std::move(rest), key + 1).second);
}

std::optional<FirstFitIndex::Key> FirstFitIndex::first_with(Bytes size) const {
  for (const Node* node = root_.get(); node != nullptr;) {
    if (node->lower && node->lower->largest >= size) {
      node = node->lower.get();
    } else if (node->size >= size) {
      return node->key;
    } else {
      node = node->higher.get();
    }
  }
  return std::nullopt;
}

FirstFitIndex::Tree FirstFitIndex::refreshed(Tree tree) {
  tree->largest = std::max({tree->size, tree->lower ? tree->lower->largest : 0,
                            tree->higher ? tree->higher->largest : 0});
  return tree;
}

FirstFitIndex::Tree FirstFitIndex::joined(Tree lower, Tree higher) {
  if (!lower) return higher;
  if (!higher) return lower;
  const SaltedHash priority;
  if (priority(lower->key) > priority(higher->key)) {
    lower->higher = joined(std::move(lower->higher), std::move(higher));
    return refreshed(std::move(lower));
  }
  higher->lower = joined(std::move(lower), std::move(higher->lower));
  return refreshed(std::move(higher));
}

std::pair<FirstFitIndex::Tree, FirstFitIndex::Tree> FirstFitIndex::cut_below(Tree tree, Key key) {
  if (!tree) return {};
  if (tree->key < key) {
    auto [lower, higher] = cut_below(std::move(tree->higher), key);
    tree->higher = std::move(lower);
    return {refreshed(std::move(tree)), std::move(higher)};
  }
  auto [lower, higher] = cut_below(std::move(tree->lower), key);
  tree->lower = std::move(higher);
  return {std::move(lower), refreshed(std::move(tree))};
}

}  // namespace allocsim
