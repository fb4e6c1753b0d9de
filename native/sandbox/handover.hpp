// Moving a process's descriptors, mappings and locks from a real file to its copy.
//
// Only the process itself can do that. So one of its threads is stopped, made to run the system
// calls one at a time, and then put back as it was.
#pragma once

#include <sys/user.h>

#include <array>
#include <cstdint>
#include <deque>
#include <string>

#include "sandbox/open_files.hpp"
#include "sandbox/proc.hpp"
#include "sandbox/tracee.hpp"

namespace allocsim::sandbox {

bool holds(pid_t thread, const Move& move);

class Handover {
 public:
  explicit Handover(pid_t thread) : thread_(thread) {}

  pid_t thread() const { return thread_; }
  void add(const Move& move);
  bool has_begun() const { return has_begun_; }

  // Call it at a PTRACE_EVENT_STOP, and then at the SIGTRAP after each single step. Gives false
  // once the thread has been put back.
  bool advance();

 private:
  struct Call {
    long number;
    std::array<Word, 6> arguments;
    std::string data;  // What an argument of kData points to.
  };

  void plan(const Move& move);
  void plan_lock(int descriptor, const Lock& lock, bool is_exclusive);
  void set_up(const Call& call) const;

  pid_t thread_;
  std::deque<Move> moves_;
  std::deque<Call> calls_;
  bool has_begun_ = false;
  user_regs_struct saved_{};
  std::uint64_t saved_mask_ = 0;
  Word instruction_ = 0;
  Word opened_ = 0;
};

}  // namespace allocsim::sandbox
