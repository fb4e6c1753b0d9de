#pragma once

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "core/bytes.hpp"

namespace allocsim {

// A set of pages, kept as runs so that a block of any size takes one entry. Each call names the
// addresses from `begin` up to `end`, which lie on the pages' boundaries.
class PageSet {
 public:
  Bytes size() const { return size_; }

  void add(Address begin, Address end) {
    if (begin >= end) return;
    remove(begin, end);
    size_ += end - begin;
    if (const auto above = runs_.extract(end)) end = above.mapped();
    const auto next = runs_.lower_bound(begin);
    if (next != runs_.begin() && std::prev(next)->second == begin) {
      std::prev(next)->second = end;
    } else {
      runs_.emplace_hint(next, begin, end);
    }
  }

  void remove(Address begin, Address end) {
    for (auto run = first_after(begin); run != runs_.end() && run->first < end;) {
      const auto [from, to] = *run;
      run = runs_.erase(run);
      size_ -= std::min(to, end) - std::max(from, begin);
      if (from < begin) runs_.emplace(from, begin);
      if (to > end) runs_.emplace(end, to);
    }
  }

  Bytes size_within(Address begin, Address end) const {
    Bytes size = 0;
    for (auto run = first_after(begin); run != runs_.end() && run->first < end; ++run) {
      size += std::min(run->second, end) - std::max(run->first, begin);
    }
    return size;
  }

  // These two take any addresses.
  bool has_any(Address begin, Address end) const {
    const auto run = first_after(begin);
    return run != runs_.end() && run->first < end;
  }
  std::pair<Address, Address> highest_run() const { return *runs_.rbegin(); }

 private:
  using Runs = std::map<Address, Address>;

  // The first run that ends above the address.
  Runs::const_iterator first_after(Address address) const {
    const auto next = runs_.upper_bound(address);
    return next != runs_.begin() && std::prev(next)->second > address ? std::prev(next) : next;
  }

  Runs runs_;
  Bytes size_ = 0;
};

}  // namespace allocsim
