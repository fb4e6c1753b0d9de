// Following every thread of the command from stop to stop.
#pragma once

#include <sys/types.h>

#include <map>
#include <ostream>
#include <set>

#include "sandbox/handover.hpp"
#include "sandbox/syscall_handlers.hpp"
#include "sandbox/tracee.hpp"

namespace allocsim::sandbox {

class Tracer {
 public:
  Tracer(pid_t command, const Sandbox& sandbox) : command_(command), sandbox_(sandbox) {}

  // Gives the command's status. What it leaves running is ended with it.
  int follow();
  // For each thread: the letter X, its number, its start and its end in monotonic seconds, 1 if it
  // failed while the command went on or else 0, and a NUL.
  void list_lifetimes(std::ostream& out) const;

 private:
  struct Lifetime {
    double start = 0;
    double end = 0;
    bool has_failed = false;
  };

  pid_t wait_for_stop(int& status) const;
  void resume(pid_t thread, int status);
  void serve(pid_t thread, int status);
  bool step_handover(pid_t thread, int status);
  bool is_deferred_write(pid_t thread);
  void start_handovers(pid_t caller);
  void forget(pid_t thread);
  std::map<pid_t, Handover>::iterator handover_by(pid_t thread);

  pid_t command_;
  Sandbox sandbox_;
  int result_ = -1;
  std::set<pid_t> threads_;
  std::map<pid_t, Lifetime> lifetimes_;
  std::map<pid_t, Tracee> diverted_;
  std::map<pid_t, Handover> handovers_;  // By process.
};

}  // namespace allocsim::sandbox
