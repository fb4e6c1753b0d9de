#include "sandbox/neighbours.hpp"

#include <fnmatch.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <vector>

#include "sandbox/proc.hpp"

namespace allocsim::sandbox {
namespace {

constexpr pid_t kEveryone = -1;
constexpr std::array kEndingSignals = {SIGHUP, SIGINT, SIGQUIT, SIGKILL, SIGTERM};
// What is written to these reaches no other process.
constexpr std::array kOwnFiles = {
    "/dev/null", "/dev/zero",  "/dev/full",  "/dev/*random", "/dev/tty",     "/dev/ptmx",
    "/dev/dxg",  "/dev/pts/*", "/dev/dri/*", "/dev/nvidia*", "/proc/self/*", "/proc/thread-self/*"};

// The names in a folder that are numbers.
std::vector<int> numbers_in(const std::string& folder) {
  std::vector<int> numbers;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; entry != end;
       entry.increment(error)) {
    const std::string name = entry->path().filename();
    if (std::isdigit(name[0]) != 0) numbers.push_back(std::stoi(name));
  }
  return numbers;
}

bool is_in_job(pid_t thread) { return status_of(thread, "TracerPid") == std::to_string(getpid()); }

// One that has ended is nobody's, and the kernel's own answer for it does no harm.
bool is_neighbour(pid_t thread) {
  if (is_in_job(thread)) return false;
  const std::string state = status_of(thread, "State");
  return !state.empty() && state[0] != 'X' &&
         (state[0] != 'Z' || status_of(thread, "Threads") != "1");
}

std::string described(pid_t process) {
  return "process " + std::to_string(process) + " (" + status_of(process, "Name") + ")";
}

}  // namespace

// A terminal that opens later is taken to be the job's.
Neighbours::Neighbours() {
  for (const int number : numbers_in("/dev/pts"))
    others_terminals_.insert("/dev/pts/" + std::to_string(number));
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    others_terminals_.erase(place_of(getpid(), stream));
}

bool Neighbours::may_signal(pid_t sender, pid_t target, int number) {
  if (taken_as_ended_.count(target) > 0 && !is_in_job(target)) throw Refusal{ESRCH};
  if (number == 0 || (target == getpid() && number == SIGALRM)) return true;
  if (target <= 0) return may_signal_group(sender, target, number);
  if (!is_neighbour(target)) return true;
  must(kill(target, 0));
  refuse_signal(number, described(target), {target});
  return false;
}

void Neighbours::refuse_signal(int number, const std::string& whom,
                               std::initializer_list<pid_t> targets) {
  note_refusal("signal " + std::to_string(number) + " to " + whom);
  // A script that stops a process often waits until it is gone.
  if (std::count(kEndingSignals.begin(), kEndingSignals.end(), number) > 0)
    taken_as_ended_.insert(targets);
}

// The job's own members of the group still get the signal. `target` is as kill() takes it.
bool Neighbours::may_signal_group(pid_t sender, pid_t target, int number) {
  const pid_t group = target == 0 ? getpgid(sender) : -target;
  std::vector<pid_t> members = numbers_in("/proc");
  const pid_t spared = process_of(sender);
  const auto is_left_out = [&](pid_t process) {
    return target == kEveryone ? process == spared : getpgid(process) != group;
  };
  members.erase(std::remove_if(members.begin(), members.end(), is_left_out), members.end());
  if (std::none_of(members.begin(), members.end(), is_neighbour)) return true;
  for (const pid_t member : members) {
    if (is_in_job(member)) kill(member, number);
  }
  if (target == kEveryone) {
    refuse_signal(number, "every process", {});
  } else if (group != getpgrp()) {  // The job shares that one with allocsim, and means only itself.
    refuse_signal(number, "process group " + std::to_string(group), {target, group});
  }
  return false;
}

bool Neighbours::hides(const Path& path) const {
  return std::any_of(taken_as_ended_.begin(), taken_as_ended_.end(), [&](pid_t process) {
    return (path + '/').rfind(proc_file(process, ""), 0) == 0 && !is_in_job(process);
  });
}

bool Neighbours::may_change(pid_t target) {
  if (target <= 0 || !is_neighbour(target)) return true;
  note_refusal("a change to " + described(target));
  return false;
}

bool Neighbours::may_write(const std::string& place) {
  const auto matches = [&](const char* pattern) { return fnmatch(pattern, place.c_str(), 0) == 0; };
  const bool is_own = matches("/proc/[0-9]*")
                          ? !is_neighbour(std::stoi(place.substr(sizeof "/proc", 9)))
                          : std::any_of(kOwnFiles.begin(), kOwnFiles.end(), matches);
  if (is_own && others_terminals_.count(place) == 0) return true;
  must(access(place.c_str(), W_OK));
  note_refusal((type_of(place) == S_IFIFO ? "a write to the FIFO " : "a write to ") + place);
  return false;
}

void Neighbours::list_refusals(std::ostream& out) const {
  for (const std::string& what : refused_) out << 'R' << what << '\0';
}

}  // namespace allocsim::sandbox
