// What becomes of each watched call.
#pragma once

#include "guard/shadow.hpp"
#include "guard/tracee.hpp"

namespace allocsim::guard {

void divert(Tracee& call, Shadow& shadow);

}  // namespace allocsim::guard
