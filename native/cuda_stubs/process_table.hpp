// What each process holds on each card. It lies in a shared file, so that they see each other.
#pragma once

#include <vector>

#include "core/bytes.hpp"

namespace allocsim::virtual_gpu {

struct ProcessUsage {
  int pid = 0;
  Bytes held = 0;
};

void publish_usage(int device, Bytes held_by_this_process);

// The living processes that have posted.
std::vector<ProcessUsage> process_table(int device);

}  // namespace allocsim::virtual_gpu
