#include "core/driver/driver.hpp"

#include <algorithm>
#include <utility>

namespace allocsim {

Driver::Driver(Card card)
    : card_(std::move(card)),
      addresses_(card_.rules.addresses, card_.addresses_end),
      stride_(2 * std::max(card_.rules.chunk, card_.rules.page)) {
  const std::size_t classes = card_.rules.class_limits.size() + 1;
  for (std::size_t i = 0; i <= classes; ++i) holes_.emplace_back(card_.rules.placement);
}

std::optional<Address> Driver::malloc(Bytes size) {
  size = round_up(size, card_.rules.alignment);
  const auto address = size > card_.rules.small_limit ? malloc_large(size) : malloc_small(size);
  if (address) note(AllocatorAction::NewSegment, *address, size);
  return address;
}

std::optional<Address> Driver::malloc_large(Bytes size) {
  const Bytes pages = round_up(size, card_.rules.page);
  const auto serial = open_region(pages, card_.rules.reuse_tails ? size : pages, tail_class());
  if (!serial) return std::nullopt;
  Region& region = regions_.at(*serial);
  ++region.users;
  allocations_[region.address] = {*serial, size};
  return region.address;
}

std::optional<Address> Driver::malloc_small(Bytes size) {
  const auto& limits = card_.rules.class_limits;
  const auto size_class = static_cast<std::size_t>(
      std::lower_bound(limits.begin(), limits.end(), size) - limits.begin());
  auto position = holes_[tail_class()].take(size);
  if (!position) position = holes_[size_class].take(size);
  if (!position && open_region(card_.rules.chunk, 0, size_class)) {
    position = holes_[size_class].take(size);
  }
  if (!position) return std::nullopt;
  const Serial serial = *position / stride_;
  Region& region = regions_.at(serial);
  ++region.users;
  const Address address = region.address + region.shared_from + (*position % stride_);
  allocations_[address] = {serial, size};
  return address;
}

std::optional<Driver::Serial> Driver::open_region(Bytes size, Bytes shared_from,
                                                  std::size_t size_class) {
  if (size > card_.capacity - committed_) return std::nullopt;
  const auto address = addresses_.place(size);
  if (!address) return std::nullopt;
  committed_ += size;
  const Serial serial = next_serial_++;
  regions_[serial] = {*address, size, shared_from, size_class, 0};
  if (shared_from < size) holes_[size_class].add(serial * stride_, size - shared_from);
  return serial;
}

void Driver::free(Address address) {
  const auto [serial, size] = allocations_.at(address);
  allocations_.erase(address);
  note(AllocatorAction::Release, address, size);
  Region& region = regions_.at(serial);
  Holes& holes = holes_[region.size_class];
  if (size <= card_.rules.small_limit) {
    holes.add((serial * stride_) + (address - region.address - region.shared_from), size);
  }
  const bool kept = region.size_class != tail_class() && !card_.rules.release_empty_chunks;
  if (--region.users > 0 || kept) return;
  holes.remove(serial * stride_);
  addresses_.vacate(region.address, region.size);
  committed_ -= region.size;
  regions_.erase(serial);
}

bool Driver::map(Address address, Bytes size) {
  if (size > card_.capacity - committed_) return false;
  committed_ += size;
  note(AllocatorAction::Map, address, size);
  return true;
}

void Driver::unmap(Address address, Bytes size) {
  committed_ -= size;
  note(AllocatorAction::Unmap, address, size);
}

}  // namespace allocsim
