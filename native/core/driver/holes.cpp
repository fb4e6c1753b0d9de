#include "core/driver/holes.hpp"

namespace allocsim {

void Holes::add(Bytes offset, Bytes size) {
  if (const auto above = holes_.find(offset + size); above != holes_.end()) {
    size += above->second.size;
    remove(above->first);
  }
  if (auto below = holes_.lower_bound(offset); below != holes_.begin()) {
    --below;
    if (below->first + below->second.size == offset) {
      offset = below->first;
      size += below->second.size;
      remove(offset);
    }
  }
  insert(offset, size);
}

std::optional<Bytes> Holes::take(Bytes size, Bytes slack) {
  const auto offset = find(size + slack);
  if (offset) {
    const Bytes rest = holes_.at(*offset).size - size;
    remove(*offset);
    if (rest > 0) insert(*offset + size, rest);
  }
  return offset;
}

void Holes::remove(Bytes offset) {
  const auto found = holes_.extract(offset);
  if (!found) return;
  if (placement_ == Placement::FirstFit) {
    by_offset_.erase(offset);
  } else {
    by_size_.erase({found.mapped().size, found.mapped().age, offset});
  }
}

void Holes::insert(Bytes offset, Bytes size) {
  const std::uint64_t age = placement_ == Placement::OldestBestFit ? ++clock_ : 0;
  holes_.emplace(offset, Hole{size, age});
  if (placement_ == Placement::FirstFit) {
    by_offset_.insert(offset, size);
  } else {
    by_size_.emplace(size, age, offset);
  }
}

std::optional<Bytes> Holes::find(Bytes size) const {
  if (placement_ == Placement::FirstFit) return by_offset_.first_with(size);
  const auto hole = by_size_.lower_bound({size, 0, 0});
  if (hole == by_size_.end()) return std::nullopt;
  return std::get<2>(*hole);
}

}  // namespace allocsim
