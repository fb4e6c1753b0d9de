// The system calls that name files, and the filter that stops a process at them.
#pragma once

#include <cstdint>
#include <map>

namespace allocsim::guard {

enum class Use : std::uint8_t {
  Read,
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
  Bind,
  Connect,
  WorkingFolder,
  Unavailable,
};

constexpr int kNone = -1;
constexpr int kNeverFollows = -2;

// Which arguments hold what.
struct Form {
  Use use;
  int name = 0;
  int folder = kNone;
  int flags = kNone;
  int second_name = kNone;
  int second_folder = kNone;
};

// By the call's number.
const std::map<long, Form>& forms();

// From now on this process and its children stop for their tracer at each of those calls. With no
// tracer, the calls fail.
bool watch_calls();

}  // namespace allocsim::guard
