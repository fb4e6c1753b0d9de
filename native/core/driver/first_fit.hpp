#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "core/bytes.hpp"

namespace allocsim {

// A size for each key. It finds the lowest key with a large enough size, in logarithmic time.
class FirstFitIndex {
 public:
  using Key = std::uint64_t;

  void insert(Key key, Bytes size);
  void erase(Key key);
  std::optional<Key> first_with(Bytes size) const;

 private:
  // A treap, ordered by key, whose nodes know the largest size under them.
  struct Node;
  using Tree = std::unique_ptr<Node>;
  struct Node {
    Key key = 0;
    Bytes size = 0;
    Bytes largest = 0;
    Tree lower;
    Tree higher;
  };

  static Tree refreshed(Tree tree);
  static Tree joined(Tree lower, Tree higher);
  static std::pair<Tree, Tree> cut_below(Tree tree, Key key);

  Tree root_;
};

}  // namespace allocsim
