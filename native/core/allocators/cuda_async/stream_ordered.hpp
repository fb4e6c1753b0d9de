// The driver's pool behind cudaMallocAsync. docs/model.md gives its rules, and which are guesses.
#pragma once

#include <cstdint>
#include <map>

#include "core/allocators/pools/exact_pool.hpp"
#include "core/allocators/pools/free_ranges.hpp"
#include "core/hashing.hpp"

namespace allocsim {

struct StreamOrderedSettings {
  Bytes alignment = 0;
  Bytes step = 0;                 // The pool grows, shrinks and remaps in pages of this size.
  Bytes release_threshold = 0;    // A synchronise gives back idle pages above it.
  Bytes live_limit = kUnlimited;  // PyTorch's memory fraction, which bounds requested bytes.
};

class StreamOrderedPool final : public ExactPool {
 public:
  StreamOrderedPool(Upstream& upstream, const StreamOrderedSettings& settings);

  Address allocate(const Request& request) override;
  void synchronize() override;
  void set_release_threshold(Bytes threshold) { settings_.release_threshold = threshold; }

  // cudaMemPoolTrimTo.
  void trim_to(Bytes kept);

 private:
  using Owner = FreeRanges::Owner;
  static constexpr Owner kAnyStream = ~Owner{0};

  std::optional<Address> place(Bytes size, StreamId stream) override;
  void take_back(Address address, Bytes size, StreamId stream) override;
  void release_idle() override { trim_to(0); }

  void leave_top_page_to_its_owner(StreamId stream);
  FreeRanges::Range find_range(Bytes size, StreamId stream) const;
  bool claim_pages(Bytes amount, StreamId stream);

  // Counts a block in or out of its pages. Returns the bytes of those that it alone uses.
  Bytes count_users(Address address, Bytes size, std::int64_t change);

  StreamOrderedSettings settings_;
  Address base_;
  Address top_;  // Nothing has been placed above it.
  FreeRanges free_;

  // An idle page can be remapped to any address, so only their amount matters.
  std::map<StreamId, Bytes> idle_by_stream_;
  Bytes idle_for_all_ = 0;
  IntegerMap<std::int64_t> users_;  // Of each page in which a block begins or ends.
};

}  // namespace allocsim
