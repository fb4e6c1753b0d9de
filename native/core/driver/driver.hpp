// The CUDA driver's chunks and pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "core/driver/address_space.hpp"
#include "core/driver/holes.hpp"
#include "core/driver/upstream.hpp"
#include "core/hashing.hpp"
#include "core/trace.hpp"

namespace allocsim {

// The values come from a Gpu profile, which has checked them. docs/gpus.md explains each.
struct DriverRules {
  Bytes alignment = 0;
  Bytes small_limit = 0;
  Bytes chunk = 0;
  Bytes page = 0;
  std::vector<Bytes> class_limits;  // Rising. Sizes above the last form one more class.
  Placement placement = Placement::FirstFit;
  bool release_empty_chunks = true;
  bool reuse_tails = false;
  AddressOrder addresses = AddressOrder::Falling;
};

struct Card {
  DriverRules rules;
  Bytes capacity = kUnlimited;  // The room for allocations.
  Bytes total = kUnlimited;     // That, and the context.
  // Far wider than a real address space, so that a replay with no limit never runs out of it.
  Address addresses_end = Address{1} << 62;
};

// A call that changed what is committed.
struct DriverCall {
  AllocatorAction action = AllocatorAction::NewSegment;
  Address address = 0;
  Bytes size = 0;
};

class Driver final : public Upstream {
 public:
  explicit Driver(Card card);

  std::optional<Address> malloc(Bytes size) override;
  void free(Address address) override;
  std::optional<Address> reserve(Bytes size) override { return addresses_.reserve(size); }
  void unreserve(Address address, Bytes size) override { addresses_.unreserve(address, size); }
  bool map(Address address, Bytes size) override;
  void unmap(Address address, Bytes size) override;
  Bytes committed() const override { return committed_; }
  Bytes total() const override { return card_.total; }

  // Changes the capacity, as other processes take memory. It must cover what is committed.
  void set_capacity(Bytes capacity) { card_.capacity = capacity; }

  // Returns the calls since the last time. Calls are logged only after the first time.
  std::vector<DriverCall> take_calls() {
    return std::exchange(calls_, std::vector<DriverCall>{}).value_or(std::vector<DriverCall>{});
  }

 private:
  using Serial = std::uint64_t;

  // Committed memory: a chunk, or the pages of one large allocation.
  struct Region {
    Address address = 0;
    Bytes size = 0;
    Bytes shared_from = 0;  // Small allocations may use the rest.
    std::size_t size_class = 0;
    std::size_t users = 0;
  };

  struct Allocation {
    Serial region = 0;
    Bytes size = 0;
  };

  void note(AllocatorAction action, Address address, Bytes size) {
    if (calls_) calls_->push_back({action, address, size});
  }
  std::optional<Address> malloc_large(Bytes size);
  std::optional<Address> malloc_small(Bytes size);
  std::optional<Serial> open_region(Bytes size, Bytes shared_from, std::size_t size_class);
  std::size_t tail_class() const { return holes_.size() - 1; }

  Card card_;
  Bytes committed_ = 0;
  std::optional<std::vector<DriverCall>> calls_;
  AddressSpace addresses_;

  // The regions of a class lie along one line, `stride_` apart and oldest first. So their holes
  // never join, and the first fit on that line is the first fit in the oldest chunk that has one.
  Bytes stride_;
  std::vector<Holes> holes_;

  Serial next_serial_ = 0;
  IntegerMap<Region> regions_;
  IntegerMap<Allocation> allocations_;
};

}  // namespace allocsim
