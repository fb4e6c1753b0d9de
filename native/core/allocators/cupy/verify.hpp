// Running the model of CuPy's pool beside a recording.
#pragma once

#include "core/replay/comparison.hpp"
#include "core/replay/outcome.hpp"

namespace allocsim {

// `recorded` has, for each request, the address that it got and what was reserved after it.
// The model is given the addresses of new segments, and CuPy's pick among equally good chunks.
// It stops at the first difference, because the pool's state is unknown from there on.
Comparison verify_cupy(Span<Request> requests, Span<Sample> recorded);

}  // namespace allocsim
