// Running the model beside a recording.
//
// The model makes every choice, given only the driver's recorded addresses and refusals. Where it
// chooses otherwise than the recorded allocator did, that is counted as a difference and the
// recording has its way, so the totals are always the recording's.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "core/allocators/torch/editor.hpp"
#include "core/replay/outcome.hpp"
#include "core/replay/recorded_driver.hpp"
#include "core/replay/start.hpp"

namespace allocsim {

struct Difference {
  std::size_t request = 0;  // One past the last, for a difference in the final state.
  Step model;
  Step recorded;
};

struct Comparison {
  std::size_t allocations = 0;
  std::size_t matched = 0;
  std::size_t differences = 0;
  std::map<PoolId, std::size_t> differences_by_pool;
  std::optional<Difference> first_difference;

  // Requests whose guessed retry can't have been one, as the cache would have served them.
  std::vector<std::uint32_t> emptied_before;

  // Steps that depend on the card's size, which a snapshot doesn't give, and so can't be checked.
  std::size_t collections = 0;
  std::size_t reservation_changes = 0;
};

struct Followed {
  Outcome outcome;
  Comparison comparison;
};

// Is shown each recorded allocation just before it is made.
class Witness {
 public:
  Witness() = default;
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  virtual ~Witness() = default;

  // `chosen` is the model's choice of free block, or null if it wanted new memory.
  virtual void see(const Request& request, Address recorded, const torch::Block* chosen,
                   torch::Editor& editor) = 0;
};

struct Subject {
  Program program;
  Recording recording;
  torch::Settings settings;
  DriverRules rules;
};

Followed follow(const Subject& subject, const Unknowns& unknowns, bool keep_timeline,
                Witness* witness = nullptr);

}  // namespace allocsim
