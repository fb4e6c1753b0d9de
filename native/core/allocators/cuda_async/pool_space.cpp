#include "core/allocators/cuda_async/pool_space.hpp"

#include <algorithm>
#include <iterator>

namespace allocsim {

PoolSpace::PoolSpace(Address base, Bytes size, Bytes page) : page_(page) {
  unmapped_.add(base, base + size);
  insert(base, {size});
}

std::optional<Address> PoolSpace::best_fit(const BySize& ranges, Bytes size) {
  const auto found = ranges.lower_bound({size, 0, 0});
  if (found == ranges.end()) return std::nullopt;
  return std::get<2>(*found);
}

std::optional<Address> PoolSpace::find_mapped(Bytes size, StreamId stream, Time now) const {
  if (const auto own = by_owner_.find(stream); own != by_owner_.end()) {
    if (const auto address = best_fit(own->second, size)) return address;
  }
  if (const auto address = best_fit(common_and_mapped_, size)) return address;
  const auto address = best_fit(of_streams_, size);
  return address && ranges_.at(*address).ready <= now ? address : std::nullopt;
}

std::optional<Address> PoolSpace::find_common(Bytes size) const {
  const auto common = by_owner_.find(kCommon);
  return common == by_owner_.end() ? std::nullopt : best_fit(common->second, size);
}

Bytes PoolSpace::growth_for(Address address, Bytes size) const {
  const Address begin = round_down(address, page_);
  const Address end = round_up(address + size, page_);
  const Bytes lacking = unmapped_.size_within(begin, end);
  return lacking - std::min(lacking, idle_.size() - idle_.size_within(begin, end));
}

void PoolSpace::take(Address address, Bytes size) {
  const Address begin = round_down(address, page_);
  const Address end = round_up(address + size, page_);
  const Bytes lacking = unmapped_.size_within(begin, end);
  unmapped_.remove(begin, end);
  idle_.remove(begin, end);
  Range rest = erase(address);
  rest.size -= size;
  if (rest.size > 0) insert(address + size, rest);
  unmap(lacking);
}

void PoolSpace::free(Address address, Bytes size, StreamId stream, Time ready) {
  insert_joined(address, {size, stream, ready});
}

bool PoolSpace::reclaim(Time now) {
  const std::size_t waiting = to_reclaim_.size();
  while (!to_reclaim_.empty() && std::get<0>(*to_reclaim_.begin()) <= now) {
    const Address address = std::get<2>(*to_reclaim_.begin());
    const Bytes size = erase(address).size;
    const auto& [start, whole] = *insert_joined(address, {size});
    idle_.add(std::max(round_down(address, page_), round_up(start, page_)),
              std::min(round_up(address + size, page_), round_down(start + whole.size, page_)));
  }
  return to_reclaim_.size() < waiting;
}

Bytes PoolSpace::unmap(Bytes amount) {
  amount = std::min(amount, idle_.size());
  for (Bytes left = amount; left > 0;) {
    const auto [begin, end] = idle_.highest_run();
    const Bytes size = std::min(left, end - begin);
    idle_.remove(end - size, end);
    unmapped_.add(end - size, end);
    const auto& [start, range] = *std::prev(ranges_.upper_bound(begin));
    common_and_mapped_.erase({range.size, range.age, start});
    left -= size;
  }
  return amount;
}

void PoolSpace::insert(Address address, Range range) {
  range.age = ++clock_;
  ranges_.emplace(address, range);
  const BySize::value_type key{range.size, range.age, address};
  by_owner_[range.owner].insert(key);
  if (range.owner != kCommon) {
    of_streams_.insert(key);
    to_reclaim_.emplace(range.ready, range.age, address);
  } else if (!unmapped_.has_any(address, address + range.size)) {
    common_and_mapped_.insert(key);
  }
}

PoolSpace::Range PoolSpace::erase(Address address) {
  const Range range = ranges_.extract(address).mapped();
  const BySize::value_type key{range.size, range.age, address};
  by_owner_[range.owner].erase(key);
  (range.owner == kCommon ? common_and_mapped_ : of_streams_).erase(key);
  to_reclaim_.erase({range.ready, range.age, address});
  return range;
}

PoolSpace::Ranges::const_iterator PoolSpace::insert_joined(Address address, Range range) {
  const auto above = ranges_.find(address + range.size);
  if (above != ranges_.end() && above->second.owner == range.owner) {
    range.size += erase(above->first).size;
  }
  if (auto below = ranges_.lower_bound(address); below != ranges_.begin()) {
    --below;
    if (below->first + below->second.size == address && below->second.owner == range.owner) {
      address = below->first;
      range.size += erase(address).size;
    }
  }
  insert(address, range);
  return ranges_.find(address);
}

}  // namespace allocsim
