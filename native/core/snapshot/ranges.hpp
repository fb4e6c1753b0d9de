#pragma once

#include <algorithm>
#include <iterator>
#include <map>

#include "core/trace.hpp"

namespace allocsim::snapshot {

// Stretches of addresses that don't overlap. A Range has an `address` and a `size`.
template <class Range>
class Ranges {
 public:
  auto begin() { return ranges_.begin(); }
  auto end() { return ranges_.end(); }

  Range* at(Address address) {
    const auto above = ranges_.upper_bound(address);
    if (above == ranges_.begin()) return nullptr;
    Range& range = std::prev(above)->second;
    return address - range.address < range.size ? &range : nullptr;
  }

  // Returns false, and adds nothing, if it would overlap.
  bool add(const Range& range) {
    const auto above = ranges_.lower_bound(range.address);
    if (above != ranges_.end() && above->first < range.address + range.size) return false;
    if (at(range.address) != nullptr) return false;
    ranges_.emplace_hint(above, range.address, range);
    return true;
  }

  // Cuts a stretch out of whichever ranges it meets, and returns how many bytes that removed.
  Bytes cut(Address address, Bytes size) {
    const Address end = address + size;
    const Range* first = at(address);
    auto entry = ranges_.lower_bound(first != nullptr ? first->address : address);
    Bytes removed = 0;
    while (entry != ranges_.end() && entry->first < end) {
      const Range whole = entry->second;
      const Address whole_end = whole.address + whole.size;
      entry = ranges_.erase(entry);
      removed += std::min(end, whole_end) - std::max(address, whole.address);
      if (whole.address < address) add(part(whole, whole.address, address));
      if (whole_end > end) add(part(whole, end, whole_end));
    }
    return removed;
  }

 private:
  static Range part(Range whole, Address from, Address to) {
    whole.address = from;
    whole.size = to - from;
    return whole;
  }

  std::map<Address, Range> ranges_;
};

}  // namespace allocsim::snapshot
