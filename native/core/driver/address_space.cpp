#include "core/driver/address_space.hpp"

#include <iterator>

namespace allocsim {
namespace {

constexpr Bytes kRangeAlignment = 32 * kMiB;

}  // namespace

AddressSpace::AddressSpace(AddressOrder order, Address end) : order_(order), end_(end) {
  gaps_.add(kFirstAddress, end - kFirstAddress);
}

std::optional<Address> AddressSpace::place(Bytes size) {
  if (order_ != AddressOrder::FallingRanges) return reserve(size);
  auto rank = largest_holes_.first_with(size);
  if (!rank) {
    const auto start = reserve(size);
    if (!start) return std::nullopt;
    Range& fresh = ranges_[*start];
    fresh.size = reserved_size(size);
    fresh.holes.add(*start, fresh.size);
    rank = fresh.rank = next_rank_--;
    range_of_rank_[*rank] = *start;
  }
  Holes& holes = ranges_.at(range_of_rank_.at(*rank)).holes;
  const auto address = holes.take(size);
  largest_holes_.erase(*rank);
  largest_holes_.insert(*rank, holes.largest());
  return address;
}

void AddressSpace::vacate(Address address, Bytes size) {
  if (order_ != AddressOrder::FallingRanges) {
    unreserve(address, size);
    return;
  }
  const auto entry = std::prev(ranges_.upper_bound(address));
  Range& range = entry->second;
  range.holes.add(address, size);
  largest_holes_.erase(range.rank);
  if (range.holes.largest() < range.size) {
    largest_holes_.insert(range.rank, range.holes.largest());
    return;
  }
  unreserve(entry->first, range.size);
  range_of_rank_.erase(range.rank);
  ranges_.erase(entry);
}

// To align a range, the driver asks the system for more than it keeps.
std::optional<Address> AddressSpace::reserve(Bytes size) {
  size = reserved_size(size);
  const Bytes slack = order_ == AddressOrder::FallingRanges ? kRangeAlignment : 0;
  const auto position = gaps_.take(size, slack);
  if (!position) return std::nullopt;
  return mirrored(*position, size);
}

void AddressSpace::unreserve(Address address, Bytes size) {
  size = reserved_size(size);
  gaps_.add(mirrored(address, size), size);
}

Bytes AddressSpace::reserved_size(Bytes size) const {
  return order_ == AddressOrder::FallingRanges ? round_up(size, kRangeAlignment) : size;
}

// Maps a position to its address when addresses fall. Applied twice, it gives the position back.
Address AddressSpace::mirrored(Bytes position, Bytes size) const {
  return order_ == AddressOrder::Rising ? position : kFirstAddress + end_ - position - size;
}

}  // namespace allocsim
