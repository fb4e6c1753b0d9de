// allocsim-sandbox FOLDER REPORT online|offline [PATTERN...] -- COMMAND...
//
// Runs the command with all its changes to files diverted into the folder, apart from other
// processes and, if offline, with its connections limited. It then lists the changes and the
// refusals in the file REPORT. It traces system calls, so it holds for any language and needs no
// privilege.
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <fstream>
#include <string>
#include <vector>

#include "sandbox/copy.hpp"
#include "sandbox/syscall_table.hpp"
#include "sandbox/tracer.hpp"

namespace allocsim::sandbox {
namespace {

constexpr int kCannotSandbox = 125, kCannotRun = 127;

pid_t command = 0;

[[noreturn]] void give_up(const char* what, int status) {
  std::perror(what);
  std::_Exit(status);
}

// Forwards allocsim's signals to the command. Any other went to the whole group already.
void pass_on(int number, siginfo_t* about, void* /*context*/) {
  if (number != SIGUSR1 && number != SIGUSR2) interruption = number;
  if (about->si_pid == getppid()) kill(command, number);
}

// allocsim/_inject/virtual sends this when the run has gone far enough.
void end_command(int /*number*/) { kill(command, SIGKILL); }

void start(char** words) {
  std::array<int, 2> ready{};
  command = pipe(ready.data()) == 0 ? fork() : -1;
  if (command < 0) give_up("fork", kCannotSandbox);
  if (command == 0) {
    close(ready[1]);
    char go = 0;
    if (read(ready[0], &go, 1) != 1) std::_Exit(kCannotSandbox);
    close(ready[0]);
    setenv("ALLOCSIM_SANDBOX", std::to_string(getppid()).c_str(), 1);
    if (!watch_calls()) give_up("seccomp", kCannotSandbox);
    // NOLINTNEXTLINE(clang-analyzer-optin.taint.GenericTaint): it is the user's own command.
    execvp(words[0], words);
    give_up(words[0], kCannotRun);
  }
  const long options = PTRACE_O_TRACESECCOMP | PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL |
                       PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE |
                       PTRACE_O_TRACEEXEC;
  if (ptrace(PTRACE_SEIZE, command, nullptr, options) != 0) give_up("ptrace", kCannotSandbox);

  struct sigaction passing{};
  passing.sa_sigaction = pass_on;
  passing.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2})
    sigaction(number, &passing, nullptr);
  std::signal(SIGALRM, end_command);
  std::signal(SIGXFSZ, SIG_IGN);
  if (write(ready[1], "", 1) != 1) give_up("write", kCannotSandbox);
}

// It comes last, since it passes no call on to another library.
void offer_direct_reads(const Shadow& shadow) {
  const std::string link = shadow.marks_file() + ".so";
  const std::string own = target_of("/proc/self/exe");
  // LD_PRELOAD can't hold a path with a space or a colon.
  if (link.find_first_of(" :") != std::string::npos) return;
  if (symlink((own.substr(0, own.rfind('/')) + "/libdirect_reads.so").c_str(), link.c_str()) != 0)
    return;
  const char* others = std::getenv("LD_PRELOAD");
  setenv("LD_PRELOAD", (others == nullptr ? link : others + (":" + link)).c_str(), 1);
  setenv(kMarksVariable, shadow.marks_file().c_str(), 1);
}

int run(int count, char** words) {
  const std::vector<std::string> arguments(words, words + count);
  const auto dashes = std::find(arguments.begin(), arguments.end(), "--");
  if (dashes - arguments.begin() < 4 || arguments.end() - dashes < 2) {
    std::fputs("This is a part of 'allocsim run'.\n", stderr);
    return kCannotSandbox;
  }
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Neighbours neighbours;
  Shadow shadow(arguments[1], {arguments.begin() + 4, dashes});
  offer_direct_reads(shadow);
  start(words + (dashes - arguments.begin()) + 1);
  OpenFiles files(shadow);
  Network network(shadow, arguments[3] == "online");
  Ipc ipc(neighbours);
  const char* of_this_rank = std::getenv("ALLOCSIM_RANK_FILES");
  RankFiles rank_files(shadow, of_this_rank == nullptr ? "" : of_this_rank);
  Tracer tracer(command, {shadow, files, network, neighbours, ipc, rank_files});
  const int status = tracer.follow();
  rank_files.finish();
  std::ofstream report(arguments[2]);
  tracer.list_lifetimes(report);
  network.list_refusals(report);
  neighbours.list_refusals(report);
  shadow.list_changes(report);
  return status;
}

}  // namespace
}  // namespace allocsim::sandbox

int main(int count, char** words) try {
  return allocsim::sandbox::run(count, words);
} catch (const std::exception& error) {
  std::fprintf(stderr, "allocsim-sandbox: %s\n", error.what());
  return allocsim::sandbox::kCannotSandbox;
}
