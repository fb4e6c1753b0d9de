// A replay from the program's requests alone.
#pragma once

#include "core/replay/outcome.hpp"
#include "core/trace.hpp"

namespace allocsim {

// Runs the requests in order, and stops at the first that fails.
Outcome run_requests(Allocator& allocator, Span<Request> requests, bool keep_timeline);

}  // namespace allocsim
