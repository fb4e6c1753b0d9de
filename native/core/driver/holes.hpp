#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "core/bytes.hpp"

namespace allocsim {

enum class Placement : std::uint8_t { FirstFit, BestFit };

// The unused stretches of a line of offsets. Every operation takes logarithmic time.
class Holes {
 public:
  explicit Holes(Placement placement) : placement_(placement) {}

  // Adds a stretch, and joins it to those that it touches.
  void add(Bytes offset, Bytes size);

  // Takes `size` from the low end of a hole that is large enough.
  std::optional<Bytes> take(Bytes size);

  // Drops the whole hole that begins at `offset`, if there is one.
  void remove(Bytes offset);

 private:
  // First fit searches a treap, ordered by offset, whose nodes know the largest hole under them.
  struct Node;
  using Tree = std::unique_ptr<Node>;
  struct Node {
    Bytes offset = 0;
    Bytes size = 0;
    Bytes largest = 0;
    Tree lower;
    Tree higher;
  };

  static Tree refreshed(Tree tree);
  static Tree joined(Tree lower, Tree higher);
  static std::pair<Tree, Tree> cut_below(Tree tree, Bytes offset);

  void insert(Bytes offset, Bytes size);
  std::optional<Bytes> first_fit(Bytes size) const;
  std::optional<Bytes> best_fit(Bytes size) const;

  Placement placement_;
  std::map<Bytes, Bytes> size_at_;
  std::set<std::pair<Bytes, Bytes>> by_size_;
  Tree root_;
};

}  // namespace allocsim
