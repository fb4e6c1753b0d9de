#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "core/bytes.hpp"
#include "core/driver/first_fit.hpp"

namespace allocsim {

// Of equal holes, BestFit takes the lowest and OldestBestFit the oldest. A hole is new when it is
// added, joined or left over.
enum class Placement : std::uint8_t { FirstFit, BestFit, OldestBestFit };

// The unused stretches of a line of offsets. Every operation takes logarithmic time.
class Holes {
 public:
  explicit Holes(Placement placement) : placement_(placement) {}

  // Adds a stretch, and joins it to those that it touches.
  void add(Bytes offset, Bytes size);

  // Takes `size` from the low end of a hole that has `slack` more than that.
  std::optional<Bytes> take(Bytes size, Bytes slack = 0);

  // Drops the whole hole that begins at `offset`, if there is one.
  void remove(Bytes offset);

  // For a best fit only.
  Bytes largest() const { return by_size_.empty() ? 0 : std::get<0>(*by_size_.rbegin()); }

 private:
  struct Hole {
    Bytes size = 0;
    std::uint64_t age = 0;
  };

  void insert(Bytes offset, Bytes size);
  std::optional<Bytes> find(Bytes size) const;

  Placement placement_;
  std::uint64_t clock_ = 0;
  std::map<Bytes, Hole> holes_;
  // Only the one that the placement needs is filled.
  std::set<std::tuple<Bytes, std::uint64_t, Bytes>> by_size_;  // Then by age and by offset.
  FirstFitIndex by_offset_;
};

}  // namespace allocsim
