// The system calls that reach files and sockets, and the filter that stops a process at them.
#pragma once

#include <cstdint>
#include <map>

namespace allocsim::sandbox {

enum class Use : std::uint8_t {
  Read,
  Stat,
  Enter,
  Open,
  Truncate,
  Create,
  Change,
  ChangeOpened,
  Unlink,
  RemoveFolder,
  Rename,
  Link,
  Write,
  Map,
  Control,
  Ioctl,
  Bind,
  Connect,
  SendTo,
  SendMessage,
  SendMessages,
  WorkingFolder,
  Unavailable,
};

constexpr int kNone = -1;
constexpr int kNeverFollows = -2;

// Which arguments of a system call hold its paths, descriptors and flags.
struct SyscallForm {
  Use use;
  int name = 0;  // Or the descriptor, for a call that takes no name.
  int folder = kNone;
  int flags = kNone;
  int second_name = kNone;
  int second_folder = kNone;
};

// The watched system calls, by number.
const std::map<long, SyscallForm>& forms();

// From now on this process and its children stop for their tracer at each of those calls. With no
// tracer, the calls fail.
bool watch_calls();

}  // namespace allocsim::sandbox
