// The processes outside the job, which it may look at and never disturb.
#pragma once

#include <sys/types.h>

#include <initializer_list>
#include <ostream>
#include <set>
#include <string>

#include "sandbox/shadow.hpp"

namespace allocsim::sandbox {

class Neighbours {
 public:
  Neighbours();

  // Each says whether the call may run. If not, the job is told that it worked, so that a script
  // which clears the way for itself goes on to its real work.
  bool may_signal(pid_t sender, pid_t target, int number);
  bool may_change(pid_t target);
  // For a FIFO, a device or one of the kernel's files.
  bool may_write(const std::string& place);

  // Whether the path lies under /proc, in the folder of a process that the job takes to be gone.
  bool hides(const Path& path) const;

  void note_refusal(const std::string& what) { refused_.insert(what); }
  // The letter R and a description for each, with a NUL after each.
  void list_refusals(std::ostream& out) const;

 private:
  bool may_signal_group(pid_t sender, pid_t target, int number);
  // Lists the signal. If it would have ended the targets, they look gone from now on.
  void refuse_signal(int number, const std::string& whom, std::initializer_list<pid_t> targets);

  std::set<std::string> others_terminals_;
  std::set<pid_t> taken_as_ended_;
  std::set<std::string> refused_;
};

}  // namespace allocsim::sandbox
