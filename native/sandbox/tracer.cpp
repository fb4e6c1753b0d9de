#include "sandbox/tracer.hpp"

#include <sys/ptrace.h>
#include <sys/wait.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "sandbox/copy.hpp"
#include "sandbox/proc.hpp"

namespace allocsim::sandbox {
namespace {

constexpr int kFailed = 1, kKilledBy = 128;
constexpr int kCallReturned = SIGTRAP | 0x80;

// A process that is asked to end has not failed, whether it dies of the signal or handles it.
bool is_failure(int status) {
  const int number = WIFEXITED(status) ? WEXITSTATUS(status) - kKilledBy : WTERMSIG(status);
  return status != 0 && number != SIGTERM && number != SIGINT && number != SIGHUP;
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace

void Tracer::list_lifetimes(std::ostream& out) const {
  for (const auto& [thread, life] : lifetimes_) {
    out << 'X' << thread << ' ' << std::to_string(life.start) << ' ' << std::to_string(life.end)
        << ' ' << life.has_failed << '\0';
  }
}

int Tracer::follow() {
  int status = 0;
  for (pid_t thread = 0; (thread = wait_for_stop(status)) > 0;) {
    const bool was_running = result_ < 0;
    if (WIFSTOPPED(status)) {
      if (threads_.insert(thread).second) lifetimes_[thread].start = now();
      was_running ? resume(thread, status) : static_cast<void>(kill(thread, SIGKILL));
    } else {
      forget(thread);
      lifetimes_[thread].end = now();
      lifetimes_[thread].has_failed |= thread != command_ && was_running && is_failure(status);
      if (thread == command_ && was_running) {
        result_ = WIFEXITED(status) ? WEXITSTATUS(status) : kKilledBy + WTERMSIG(status);
      }
    }
    if (was_running && result_ >= 0) {
      for (const pid_t other : threads_) kill(other, SIGKILL);
    }
  }
  return result_;
}

// A thread that writes to a mapping faults again and again until its handover is done. waitpid is
// not fair, and could go on reporting that thread alone, so the handovers come first.
pid_t Tracer::wait_for_stop(int& status) const {
  for (const auto& [process, handover] : handovers_) {
    if (waitpid(handover.thread(), &status, __WALL | WNOHANG) > 0) return handover.thread();
  }
  return waitpid(-1, &status, __WALL);
}

// Handles a stop and resumes the thread. A Refusal outside any call ends the command.
void Tracer::resume(pid_t thread, int status) {
  try {
    if (!step_handover(thread, status)) serve(thread, status);
  } catch (const Refusal& refusal) {
    user_regs_struct registers{};
    if (ptrace(PTRACE_GETREGS, thread, nullptr, &registers) != 0) return;  // It has been killed.
    result_ = refusal.error == EINTR ? kKilledBy + interruption : kFailed;
    if (refusal.error == EINTR) return;
    std::fprintf(stderr, "allocsim: the command can't be given its copy of a file: %s\n",
                 std::strerror(refusal.error));
  }
}

void Tracer::serve(pid_t thread, int status) {
  const int event = status >> 16;
  const int number = WSTOPSIG(status);
  auto request = PTRACE_CONT;
  long delivered = event == 0 && number != kCallReturned ? number : 0;
  if (event == PTRACE_EVENT_SECCOMP) {
    Tracee call(thread);
    divert(call, sandbox_);
    if (call.let_run()) {
      diverted_.insert_or_assign(thread, call);
      request = PTRACE_SYSCALL;
    }
  } else if (number == kCallReturned) {
    if (const auto call = diverted_.extract(thread)) call.mapped().finish();
  } else if (event == PTRACE_EVENT_EXEC) {
    // A thread that calls exec takes its leader's number.
    unsigned long former = 0;
    ptrace(PTRACE_GETEVENTMSG, thread, nullptr, &former);
    if (static_cast<pid_t>(former) != thread) forget(static_cast<pid_t>(former));
    handovers_.erase(thread);
  } else if (event == PTRACE_EVENT_STOP && number != SIGTRAP) {
    request = PTRACE_LISTEN;
  } else if (delivered == SIGSEGV && is_deferred_write(thread)) {
    delivered = 0;
  }
  start_handovers(thread);
  // Any stop cancels an interrupt, so it is asked for again.
  if (request != PTRACE_LISTEN && handover_by(thread) != handovers_.end()) {
    ptrace(PTRACE_INTERRUPT, thread, nullptr, nullptr);
  }
  ptrace(request, thread, nullptr, delivered);
}

// Says whether the stop was a handover's.
bool Tracer::step_handover(pid_t thread, int status) {
  const auto found = handover_by(thread);
  if (found == handovers_.end()) return false;
  Handover& handover = found->second;
  const int awaited = SIGTRAP | (handover.has_begun() ? 0 : PTRACE_EVENT_STOP << 8);
  const bool is_awaited = status >> 8 == awaited;
  if (!is_awaited && !handover.has_begun()) return false;
  const bool goes_on = !is_awaited || handover.advance();
  if (!goes_on) handovers_.erase(found);
  ptrace(goes_on ? PTRACE_SINGLESTEP : PTRACE_CONT, thread, nullptr, nullptr);
  return true;
}

bool Tracer::is_deferred_write(pid_t thread) {
  siginfo_t about{};
  ptrace(PTRACE_GETSIGINFO, thread, nullptr, &about);
  return about.si_code == SEGV_ACCERR &&
         sandbox_.files.handle_fault(thread, reinterpret_cast<std::uint64_t>(about.si_addr));
}

void Tracer::start_handovers(pid_t caller) {
  const std::vector<Move> moves = sandbox_.files.take_moves();
  if (moves.empty()) return;
  // One thread for each process. The caller is stopped already, and must not run on beforehand.
  std::map<pid_t, pid_t> chosen = {{process_of(caller), caller}};
  for (const pid_t thread : threads_) chosen.try_emplace(process_of(thread), thread);
  for (const auto& [process, thread] : chosen) {
    for (const Move& move : moves) {
      if (!holds(thread, move)) continue;
      const auto [entry, is_new] = handovers_.try_emplace(process, thread);
      entry->second.add(move);
      if (is_new) ptrace(PTRACE_INTERRUPT, thread, nullptr, nullptr);
    }
  }
}

void Tracer::forget(pid_t thread) {
  threads_.erase(thread);
  diverted_.erase(thread);
  if (const auto found = handover_by(thread); found != handovers_.end()) handovers_.erase(found);
}

std::map<pid_t, Handover>::iterator Tracer::handover_by(pid_t thread) {
  return std::find_if(handovers_.begin(), handovers_.end(),
                      [&](const auto& entry) { return entry.second.thread() == thread; });
}

}  // namespace allocsim::sandbox
