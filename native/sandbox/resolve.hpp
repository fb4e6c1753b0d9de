// Following a path name as the kernel would, but through the shadow.
#pragma once

#include <sys/types.h>

#include <string>

#include "sandbox/shadow.hpp"

namespace allocsim::sandbox {

struct Lookup {
  pid_t thread;
  int folder;  // A descriptor, or AT_FDCWD.
  std::string name;
  bool follows_link;  // If the last name is one.
  bool writes;
};

struct Resolved {
  Path path;
  bool kernel_agrees;  // It would come to that same path among the real files.
};

Resolved resolve(const Shadow& shadow, const Lookup& lookup);

}  // namespace allocsim::sandbox
