#include <map>
#include <optional>

#include "random_rules.hpp"

namespace allocsim {
namespace {

// The same search as Holes makes, over one flag for each offset.
std::optional<Bytes> search(const std::vector<bool>& free, Bytes size, Placement placement) {
  std::optional<Bytes> best;
  Bytes best_length = 0;
  for (Bytes start = 0, end = 0; start < free.size(); start = end + 1) {
    for (end = start; end < free.size() && free[end];) ++end;
    const Bytes length = end - start;
    const bool better = !best || (placement == Placement::BestFit && length < best_length);
    if (length >= size && better) {
      best = start;
      best_length = length;
    }
  }
  return best;
}

// Removes an entry at random, and returns it.
std::pair<Bytes, Bytes> take_any(std::map<Bytes, Bytes>& entries, Dice& dice) {
  auto entry = entries.begin();
  std::advance(entry, dice.below(entries.size()));
  const std::pair<Bytes, Bytes> taken = *entry;
  entries.erase(entry);
  return taken;
}

}  // namespace

void test_holes(Dice& dice) {
  const Placement placement = dice.one_in(2) ? Placement::FirstFit : Placement::BestFit;
  std::vector<bool> free(400, true);
  Holes holes(placement);
  holes.add(0, free.size());
  std::map<Bytes, Bytes> taken;
  for (int step = 0; step < 300; ++step) {
    if (!taken.empty() && dice.below(5) < 2) {
      const auto [offset, size] = take_any(taken, dice);
      holes.add(offset, size);
      for (Bytes i = 0; i < size; ++i) free[offset + i] = true;
      continue;
    }
    const Bytes size = dice.size(5);
    const auto offset = holes.take(size);
    CHECK(offset == search(free, size, placement));
    if (!offset) continue;
    taken[*offset] = size;
    for (Bytes i = 0; i < size; ++i) free[*offset + i] = false;
  }
}

void test_driver(Dice& dice) {
  DriverRules rules = modern_rules();
  if (dice.one_in(2)) rules = {512, kMiB, kMiB, kMiB / 8, {1024, 4096, 65536}};
  rules.placement = static_cast<Placement>(dice.below(3));
  rules.reuse_tails = dice.one_in(2);
  rules.addresses = static_cast<AddressOrder>(dice.below(3));
  const Bytes capacity = 40 * kMiB;
  Driver driver({rules, capacity, capacity});
  std::map<Address, Bytes> live;
  for (int step = 0; step < 600; ++step) {
    if (!live.empty() && dice.below(5) < 2) {
      driver.free(take_any(live, dice).first);
      continue;
    }
    const Bytes size = dice.size(23);
    const Bytes before = driver.committed();
    const auto address = driver.malloc(size);
    CHECK(driver.committed() <= capacity && (address || driver.committed() == before));
    if (!address) continue;
    CHECK(*address % rules.alignment == 0);
    const auto above = live.lower_bound(*address);
    CHECK(above == live.end() || above->first >= *address + size);
    CHECK(above == live.begin() || std::prev(above)->first + std::prev(above)->second <= *address);
    live[*address] = size;
  }
  while (!live.empty()) driver.free(take_any(live, dice).first);
  CHECK(driver.committed() == 0);
}

}  // namespace allocsim
