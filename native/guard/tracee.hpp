// A thread that is stopped at a system call, on x86-64.
#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace allocsim::guard {

using Word = unsigned long long;

class Tracee {
 public:
  explicit Tracee(pid_t thread);

  pid_t thread() const { return thread_; }
  long number() const { return static_cast<long>(at_entry_.orig_rax); }
  Word argument(int index) const;
  int flags(int index) const { return static_cast<int>(argument(index)); }

  std::string read(Word address, std::size_t size) const;
  std::string read_text(Word address) const;
  void write(Word address, const std::string& bytes) const;

  // The call runs with these in place of its own arguments.
  void replace(int index, Word value);
  void replace(int index, const std::string& bytes);
  // It doesn't run at all.
  void answer(long result);

  // True if restore_arguments() must be called once the call has returned.
  bool let_run() const;
  void restore_arguments() const;

 private:
  pid_t thread_;
  user_regs_struct at_entry_{}, changed_{};
  Word scratch_;
  bool is_replaced_ = false, is_answered_ = false;
};

}  // namespace allocsim::guard
