#include "sandbox/handover.hpp"

#include <sys/file.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <utility>

namespace allocsim::sandbox {
namespace {

// In place of an argument: the descriptor that was last opened, and the call's data.
constexpr Word kOpened = ~Word{0}, kData = kOpened - 1;

template <class Number>
Word word(Number number) {
  return static_cast<Word>(number);
}

// The kernel's own page of code has one in every process.
Word find_syscall_instruction(pid_t thread) {
  for (const Mapping& mapping : mappings_of(thread)) {
    if (mapping.place != "[vdso]") continue;
    const std::string code = Tracee(thread).read(mapping.start, mapping.end - mapping.start);
    if (const auto at = code.find("\x0f\x05"); at != std::string::npos) return mapping.start + at;
  }
  throw Refusal{ENOSYS};
}

std::vector<Mapping> mappings_to_move(pid_t thread, const Move& move) {
  std::vector<Mapping> found;
  if (!move.sharing.is_mapped) return found;
  for (Mapping& mapping : mappings_of(thread)) {
    if (mapping.is_shared && mapping.place == move.real) found.push_back(std::move(mapping));
  }
  return found;
}

}  // namespace

bool holds(pid_t thread, const Move& move) {
  return !descriptors_of(thread, move.real).empty() || !mappings_to_move(thread, move).empty();
}

void Handover::add(const Move& move) {
  const auto is_same = [&](const Move& other) { return other.real == move.real; };
  if (std::none_of(moves_.begin(), moves_.end(), is_same)) moves_.push_back(move);
}

bool Handover::advance() {
  user_regs_struct now{};
  ptrace(PTRACE_GETREGS, thread_, nullptr, &now);
  if (!std::exchange(has_begun_, true)) {
    saved_ = now;
    instruction_ = find_syscall_instruction(thread_);
    std::uint64_t all_but_trap = ~(std::uint64_t{1} << (SIGTRAP - 1));
    ptrace(PTRACE_GETSIGMASK, thread_, sizeof saved_mask_, &saved_mask_);
    ptrace(PTRACE_SETSIGMASK, thread_, sizeof all_but_trap, &all_but_trap);
  } else {
    if (calls_.front().number == SYS_open) {
      if (static_cast<long>(now.rax) < 0) throw Refusal{-static_cast<int>(now.rax)};
      opened_ = now.rax;
    }
    calls_.pop_front();
  }
  for (; calls_.empty() && !moves_.empty(); moves_.pop_front()) plan(moves_.front());
  if (!calls_.empty()) {
    set_up(calls_.front());
    return true;
  }
  ptrace(PTRACE_SETREGS, thread_, nullptr, &saved_);
  ptrace(PTRACE_SETSIGMASK, thread_, sizeof saved_mask_, &saved_mask_);
  return false;
}

void Handover::plan(const Move& move) {
  const auto with_copy = [&](int flags, std::initializer_list<Call> calls) {
    calls_.push_back({SYS_open, {kData, word(flags | O_CLOEXEC)}, move.copy});
    calls_.insert(calls_.end(), calls);
    calls_.push_back({SYS_close, {kOpened}, ""});
  };
  for (const Mapping& mapping : mappings_to_move(thread_, move)) {
    const bool writes = move.sharing.is_mapped_to_write;
    const Word access = writes ? PROT_READ | PROT_WRITE : PROT_READ;
    with_copy(writes ? O_RDWR : O_RDONLY, {{SYS_mmap,
                                            {mapping.start, mapping.end - mapping.start, access,
                                             MAP_SHARED | MAP_FIXED, kOpened, mapping.offset},
                                            ""}});
  }
  std::vector<std::pair<int, Lock>> locks;
  for (const int descriptor : descriptors_of(thread_, move.real)) {
    const DescriptorInfo info = info_of(thread_, descriptor);
    // One that can write was given to the command by its user, as its output may be.
    if ((info.flags & O_ACCMODE) != O_RDONLY) continue;
    const int flags =
        (info.flags & kDeferred) != 0 ? (info.flags & ~kDeferred) | O_RDWR : info.flags;
    with_copy(flags, {{SYS_lseek, {kOpened, word(info.position), SEEK_SET}, ""},
                      {SYS_dup3, {kOpened, word(descriptor), word(flags & O_CLOEXEC)}, ""}});
    for (const Lock& lock : info.locks) locks.emplace_back(descriptor, lock);
  }
  // Last, as closing any descriptor of a file drops the process's POSIX locks on it.
  const bool is_locker = move.sharing.locker == process_of(thread_);
  for (const auto& [descriptor, lock] : locks) {
    plan_lock(descriptor, lock, lock.is_exclusive || (is_locker && lock.kind != "FLOCK"));
  }
}

void Handover::plan_lock(int descriptor, const Lock& lock, bool is_exclusive) {
  if (lock.kind == "FLOCK") {
    const Word operation = word((is_exclusive ? LOCK_EX : LOCK_SH) | LOCK_NB);
    return calls_.push_back({SYS_flock, {word(descriptor), operation}, ""});
  }
  const struct flock range{static_cast<short>(is_exclusive ? F_WRLCK : F_RDLCK), SEEK_SET,
                           lock.start, lock.length, 0};
  const Word command = lock.kind == "OFDLCK" ? F_OFD_SETLK : F_SETLK;
  calls_.push_back({SYS_fcntl, {word(descriptor), command, kData}, bytes_of(range)});
}

void Handover::set_up(const Call& call) const {
  user_regs_struct registers = saved_;
  registers.rip = instruction_;
  registers.rax = word(call.number);
  registers.orig_rax = ~Word{0};  // Or the kernel would restart the call that it was in.
  Tracee next(thread_, registers);
  for (int index = 0; index < static_cast<int>(call.arguments.size()); ++index) {
    const Word value = call.arguments.at(static_cast<std::size_t>(index));
    if (value == kData) {
      next.replace(index, call.data);
    } else {
      next.replace(index, value == kOpened ? opened_ : value);
    }
  }
  next.let_run();
}

}  // namespace allocsim::sandbox
