#include "sandbox/tracee.hpp"

#include <sys/ptrace.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "sandbox/shadow.hpp"

namespace allocsim::sandbox {
namespace {

using Registers = user_regs_struct;

constexpr std::array kArguments = {&Registers::rdi, &Registers::rsi, &Registers::rdx,
                                   &Registers::r10, &Registers::r8,  &Registers::r9};
constexpr Word kRedZone = 128;  // A function may keep its data this far below the stack's top.
constexpr Word kPage = 4096;
constexpr Word kSyscallLength = 2;

auto member(int index) { return kArguments.at(static_cast<std::size_t>(index)); }

Registers registers_of(pid_t thread) {
  Registers registers{};
  ptrace(PTRACE_GETREGS, thread, nullptr, &registers);
  return registers;
}

}  // namespace

Tracee::Tracee(pid_t thread) : Tracee(thread, registers_of(thread)) {}

Tracee::Tracee(pid_t thread, const Registers& registers)
    : thread_(thread),
      at_entry_(registers),
      changed_(registers),
      scratch_(registers.rsp - kRedZone) {}

Word Tracee::argument(int index) const { return at_entry_.*member(index); }

std::string Tracee::read(Word address, std::size_t size) const {
  std::string bytes(size, '\0');
  const iovec ours{bytes.data(), size};
  const iovec theirs{reinterpret_cast<void*>(address), size};  // NOLINT(performance-no-int-to-ptr)
  if (process_vm_readv(thread_, &ours, 1, &theirs, 1, 0) != static_cast<ssize_t>(size))
    throw Refusal{EFAULT};
  return bytes;
}

std::string Tracee::read_text(Word address) const {
  for (std::string text; text.size() < PATH_MAX;) {
    text += read(address + text.size(), kPage - ((address + text.size()) % kPage));
    if (const auto end = text.find('\0'); end != std::string::npos) return text.substr(0, end);
  }
  throw Refusal{ENAMETOOLONG};
}

// Writes a word at a time, as only that way makes the kernel grow the stack.
void Tracee::write(Word address, const std::string& bytes) const {
  for (std::size_t done = 0; done < bytes.size(); done += sizeof(long)) {
    const std::size_t size = std::min(sizeof(long), bytes.size() - done);
    long word = size < sizeof(long) ? ptrace(PTRACE_PEEKDATA, thread_, address + done, nullptr) : 0;
    std::memcpy(&word, &bytes[done], size);
    if (ptrace(PTRACE_POKEDATA, thread_, address + done, word) != 0) throw Refusal{EFAULT};
  }
}

void Tracee::replace(int index, Word value) {
  changed_.*member(index) = value;
  is_replaced_ = true;
}

void Tracee::replace(int index, const std::string& bytes) { replace(index, put(bytes)); }

Word Tracee::put(const std::string& bytes) {
  scratch_ = (scratch_ - bytes.size() - 1) / 16 * 16;
  write(scratch_, bytes + '\0');
  return scratch_;
}

void Tracee::answer(long result) {
  changed_ = at_entry_;
  changed_.orig_rax = ~Word{0};
  changed_.rax = static_cast<Word>(result);
  is_answered_ = true;
}

void Tracee::repeat() {
  answer(number());
  changed_.rip -= kSyscallLength;
}

bool Tracee::let_run() const {
  if (is_replaced_ || is_answered_) ptrace(PTRACE_SETREGS, thread_, nullptr, &changed_);
  return (is_replaced_ || on_success_) && !is_answered_;
}

void Tracee::finish() const {
  Registers now = registers_of(thread_);
  for (const auto argument : kArguments) now.*argument = at_entry_.*argument;
  ptrace(PTRACE_SETREGS, thread_, nullptr, &now);
  if (on_success_ && now.rax == 0) on_success_(*this);
}

}  // namespace allocsim::sandbox
