// A driver that answers as the recording's did.
#pragma once

#include <cstddef>
#include <exception>
#include <functional>
#include <map>
#include <vector>

#include "core/driver/driver.hpp"
#include "core/replay/comparison.hpp"
#include "core/trace.hpp"

namespace allocsim {

// Thrown when the model makes a call that the recording lacks.
struct UnrecordedCall : std::exception {
  explicit UnrecordedCall(const Choice& attempted) : step(attempted) {}
  Choice step;
};

// It gives the model addresses and refusals, and nothing else. A request for memory is refused
// while the recording shows that the allocator had yet to make room for it.
class RecordedDriver final : public Upstream {
 public:
  RecordedDriver(const DriverRules& rules, Bytes total, std::function<void(BlockId)> complete);

  // Sets the calls that were recorded for the next request.
  void expect(Span<RecordedCall> calls, bool ends_in_failure) {
    calls_ = calls;
    next_ = 0;
    fails_ = ends_in_failure;
    if (!calls.empty()) index_calls();
  }

  // The first call that hasn't been made, or null.
  const RecordedCall* pending() const { return next_ < calls_.size() ? &calls_[next_] : nullptr; }

  // Counts the pending call as made.
  void skip();

  // Accounts for a segment that was there from the start.
  void adopt(const Segment& segment);

  std::optional<Address> malloc(Bytes size) override;
  void free(Address address) override;
  std::optional<Address> reserve(Bytes size) override;
  void unreserve(Address /*address*/, Bytes /*size*/) override {}
  bool map(Address address, Bytes size) override;
  void unmap(Address address, Bytes size) override;
  bool at_limit() const override;
  void synchronize() override;
  Bytes committed() const override { return accounts_.committed(); }
  Bytes total() const override { return accounts_.total(); }

 private:
  void index_calls();
  void give_back(const Choice& step);
  void make(std::size_t index);
  void charge(const Choice& step);

  Driver accounts_;  // Says what the recorded calls cost.
  IntegerMap<Address> account_of_;
  std::function<void(BlockId)> complete_;

  Span<RecordedCall> calls_;
  std::vector<bool> made_;
  std::multimap<Address, std::size_t> releases_;  // Their order among themselves means nothing.
  std::size_t next_ = 0;
  bool fails_ = false;
};

}  // namespace allocsim
