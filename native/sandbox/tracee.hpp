// A thread that is stopped at a system call, on x86-64.
#pragma once

#include <sys/types.h>
#include <sys/user.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <string>
#include <utility>

namespace allocsim::sandbox {

using Word = unsigned long long;

template <class Value>
std::string bytes_of(const Value& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

class Tracee {
 public:
  explicit Tracee(pid_t thread);
  Tracee(pid_t thread, const user_regs_struct& registers);

  pid_t thread() const { return thread_; }
  long number() const { return static_cast<long>(at_entry_.orig_rax); }
  Word argument(int index) const;
  int flags(int index) const { return static_cast<int>(argument(index)); }

  std::string read(Word address, std::size_t size) const;
  template <class Value>
  Value read(Word address) const {
    Value value{};
    std::memcpy(&value, read(address, sizeof value).data(), sizeof value);
    return value;
  }
  std::string read_text(Word address) const;
  void write(Word address, const std::string& bytes) const;

  // Puts the bytes and a NUL below the thread's stack, and gives their address.
  Word put(const std::string& bytes);
  // The call runs with these in place of its own arguments.
  void replace(int index, Word value);
  void replace(int index, const std::string& bytes);
  // Skips the call, and gives the thread this result.
  void answer(long result);
  // Skips the call, and has the thread make it again.
  void repeat();
  // The function is called if the call succeeds.
  void on_success(std::function<void(const Tracee&)> function) {
    on_success_ = std::move(function);
  }

  // True if finish() must be called once the call has returned.
  bool let_run() const;
  void finish() const;

 private:
  pid_t thread_;
  user_regs_struct at_entry_{}, changed_{};
  Word scratch_;
  bool is_replaced_ = false, is_answered_ = false;
  std::function<void(const Tracee&)> on_success_;
};

}  // namespace allocsim::sandbox
