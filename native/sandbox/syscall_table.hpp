// The system calls that reach files, sockets and other processes, and the filter that stops at
// them.
#pragma once

#include <cstdint>
#include <map>

namespace allocsim::sandbox {

enum class Use : std::uint8_t {
  Read,
  ReadLink,
  Execute,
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
  Signal,
  SignalByDescriptor,
  Schedule,
  Prioritize,
  Intrude,
  GetIpc,
  UseIpc,
  NameQueue,
  ChangeMachine,
  Unavailable,
};

constexpr int kNone = -1;
constexpr int kNeverFollows = -2;

// Which arguments of a system call hold its paths, descriptors and flags.
struct SyscallForm {
  Use use;
  int name = 0;  // Or the descriptor or the process, for a call that takes no name.
  int folder = kNone;
  int flags = kNone;  // Or the signal, or the command.
  int second_name = kNone;
  int second_folder = kNone;
};

// The watched system calls, by number.
const std::map<long, SyscallForm>& forms();

// From now on this process and its children stop for their tracer at each of those calls. With no
// tracer, the calls fail.
bool watch_calls();

}  // namespace allocsim::sandbox
