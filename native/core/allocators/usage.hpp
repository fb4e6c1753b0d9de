// The running totals from which the ledger is drawn.
#pragma once

#include <algorithm>
#include <tuple>

#include "core/bytes.hpp"

namespace allocsim {

// The ledger's other lines (rounding, stranded, driver_granularity) are differences of these.
struct Usage {
  Bytes requested = 0;
  Bytes allocated = 0;
  Bytes awaiting_streams = 0;
  Bytes held_by_pools = 0;
  Bytes releasable = 0;
  Bytes reserved = 0;
  Bytes committed = 0;
};

struct Peaks {
  Bytes allocated = 0;
  Bytes committed = 0;
  Usage usage;  // At the peak of reserved memory, then of allocated, then of committed.

  void observe(const Usage& now) {
    allocated = std::max(allocated, now.allocated);
    committed = std::max(committed, now.committed);
    if (std::tie(now.reserved, now.allocated, now.committed) >
        std::tie(usage.reserved, usage.allocated, usage.committed)) {
      usage = now;
    }
  }
};

}  // namespace allocsim
