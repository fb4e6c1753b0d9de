// Copying a real file, so that the command can change the copy.
#pragma once

#include <csignal>
#include <string>

namespace allocsim::sandbox {

// The last signal that asked for an end. A handler sets it, and a copy under way then gives up.
extern volatile std::sig_atomic_t interruption;

// Holes stay holes, and the time of the last change is kept. Throws Refusal.
void copy_content(const std::string& from, const std::string& to);

}  // namespace allocsim::sandbox
