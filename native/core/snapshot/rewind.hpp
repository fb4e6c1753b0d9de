#pragma once

#include <vector>

#include "core/snapshot/raw.hpp"

namespace allocsim::snapshot {

struct Start {
  std::vector<Segment> segments;
  std::vector<StartBlock> blocks;
};

// Undoes a device's events, from its final segments back to the state in which recording began.
// Where events don't name their pool, this gives each new segment the pool that it ended up in.
Start rewind(RawDevice& device, const Hints& hints);

}  // namespace allocsim::snapshot
