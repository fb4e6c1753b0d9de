// Diverts, refuses or passes each watched system call.
#pragma once

#include "sandbox/ipc.hpp"
#include "sandbox/neighbours.hpp"
#include "sandbox/network.hpp"
#include "sandbox/open_files.hpp"
#include "sandbox/rank_files.hpp"
#include "sandbox/shadow.hpp"
#include "sandbox/tracee.hpp"

namespace allocsim::sandbox {

struct Sandbox {
  Shadow& shadow;
  OpenFiles& files;
  Network& network;
  Neighbours& neighbours;
  Ipc& ipc;
  RankFiles& rank_files;
};

void divert(Tracee& call, const Sandbox& sandbox);

}  // namespace allocsim::sandbox
