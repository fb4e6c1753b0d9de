// What becomes of each watched call.
#pragma once

#include "guard/network.hpp"
#include "guard/open_files.hpp"
#include "guard/shadow.hpp"
#include "guard/tracee.hpp"

namespace allocsim::guard {

struct Sandbox {
  Shadow& shadow;
  OpenFiles& files;
  Network& network;
};

void divert(Tracee& call, const Sandbox& sandbox);

}  // namespace allocsim::guard
