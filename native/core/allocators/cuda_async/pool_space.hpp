// The stream-ordered pool's free addresses, and which of its pages are mapped.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <tuple>

#include "core/allocators/cuda_async/page_set.hpp"
#include "core/trace.hpp"

namespace allocsim {

// A freed range first belongs to its stream. Once the pool has reclaimed it, it is common to all,
// and its pages can be unmapped. Of equal ranges the oldest is taken, and a range is new when it is
// freed, reclaimed, joined or left over.
class PoolSpace {
 public:
  // On any clock. A stream's range is ready once the GPU has got as far as its free.
  using Time = double;

  PoolSpace(Address base, Bytes size, Bytes page);

  // The best fit among the stream's own ranges, then among the common ones that are wholly mapped,
  // and then among the other streams'.
  std::optional<Address> find_mapped(Bytes size, StreamId stream, Time now) const;
  std::optional<Address> find_common(Bytes size) const;

  // What a block there would need, beyond the idle pages that can be remapped to it.
  Bytes growth_for(Address address, Bytes size) const;
  // Takes the low end of the range that begins there, and maps its pages.
  void take(Address address, Bytes size);
  void free(Address address, Bytes size, StreamId stream, Time ready);

  // Makes the ranges common that are ready by then. Returns whether there were any.
  bool reclaim(Time now);
  // Unmaps up to that much of the idle pages, from the top down. Returns how much.
  Bytes unmap(Bytes amount);

 private:
  using Owner = std::uint64_t;
  using Age = std::uint64_t;
  static constexpr Owner kCommon = ~Owner{0};

  struct Range {
    Bytes size = 0;
    Owner owner = kCommon;
    Time ready = 0;
    Age age = 0;
  };
  using Ranges = std::map<Address, Range>;
  using BySize = std::set<std::tuple<Bytes, Age, Address>>;

  static std::optional<Address> best_fit(const BySize& ranges, Bytes size);
  void insert(Address address, Range range);
  Range erase(Address address);
  Ranges::const_iterator insert_joined(Address address, Range range);

  Bytes page_;
  Age clock_ = 0;
  Ranges ranges_;
  std::map<Owner, BySize> by_owner_;
  BySize of_streams_, common_and_mapped_;
  std::set<std::tuple<Time, Age, Address>> to_reclaim_;
  PageSet unmapped_;
  PageSet idle_;  // Mapped, and wholly within a common range.
};

}  // namespace allocsim
