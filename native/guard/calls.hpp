// The system calls that name files, and what becomes of each.
#pragma once

#include "guard/shadow.hpp"
#include "guard/tracee.hpp"

namespace allocsim::guard {

// From now on this process and its children stop for their tracer at each of those calls. With no
// tracer, the calls fail.
bool watch_calls();

void divert(Tracee& call, Shadow& shadow);

}  // namespace allocsim::guard
