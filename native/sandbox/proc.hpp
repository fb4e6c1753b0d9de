// What /proc tells of a traced thread.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <vector>

namespace allocsim::sandbox {

std::string proc_file(pid_t thread, const std::string& name);

// Where a thread's descriptor, or its working folder, really leads.
std::string place_of(pid_t thread, int descriptor);

// A field of the thread's status, such as "Tgid". It is empty if the thread is gone.
std::string status_of(pid_t thread, const std::string& field);

pid_t process_of(pid_t thread);

// The thread's descriptors that refer to that file.
std::vector<int> descriptors_of(pid_t thread, const std::string& place);

struct Lock {
  std::string kind;  // FLOCK, POSIX or OFDLCK.
  bool is_exclusive;
  off_t start, length;
};

struct DescriptorInfo {
  int flags = 0;
  off_t position = 0;
  pid_t process = 0;  // The one that a pidfd stands for.
  std::vector<Lock> locks;
};

DescriptorInfo info_of(pid_t thread, int descriptor);

struct Mapping {
  std::uint64_t start = 0, end = 0, offset = 0;
  bool is_writable = false, is_shared = false;
  std::string place;
};

std::vector<Mapping> mappings_of(pid_t thread);

}  // namespace allocsim::sandbox
