#include "sandbox/resolve.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <regex>

#include "sandbox/proc.hpp"

namespace allocsim::sandbox {
namespace {

constexpr int kMostLinks = 40;

// What lies under /proc is left to the kernel, unless it leads back to ordinary files. This gives
// the path that it then stands for, or nothing.
std::string way_out_of_proc(const Lookup& lookup, const std::string& rest) {
  static const std::regex link("/+(self|thread-self|[0-9]+)/+(cwd|root|fd/+([0-9]+))(/.*)?");
  std::smatch found;
  if (!std::regex_match(rest, found, link)) return "";
  const bool is_standard_stream = found[3].length() == 1 && found[3].compare("2") <= 0;
  if (!found[4].matched && (!lookup.writes || !lookup.follows_link || is_standard_stream))
    return "";
  const std::string owner = found.str(1).back() == 'f' ? std::to_string(lookup.thread) : found[1];
  const std::string target = target_of("/proc/" + owner + "/" + found.str(2));
  return target[0] == '/' && type_of(target) != 0 ? target + found.str(4) : "";
}

class Walk {
 public:
  Walk(const Shadow& shadow, const Lookup& lookup) : shadow_(shadow), lookup_(lookup) {
    if (lookup.name[0] != '/') {
      const std::string start = place_of(lookup.thread, lookup.folder);
      if (start[0] != '/') throw Refusal{start.empty() ? EBADF : ENOTDIR};
      if (const auto type = type_of(start); type != S_IFDIR)
        throw Refusal{type == 0 ? ENOENT : ENOTDIR};
      at_ = shadow.name_of(start);
      kernel_agrees_ = at_ == start;
    }
    go_on_with(lookup.name);
  }

  Resolved to_the_end() {
    for (std::size_t start = 0; (start = rest_.find_first_not_of('/')) != std::string::npos;) {
      const std::size_t end = std::min(rest_.find('/', start), rest_.size());
      const std::string name = rest_.substr(start, end - start);
      rest_.erase(0, end);
      step(name);
    }
    return {at_, kernel_agrees_};
  }

 private:
  void go_on_with(const std::string& target) {
    if (++links_ > kMostLinks) throw Refusal{ELOOP};
    if (target[0] != '/') {
      rest_.insert(0, target);
      return;
    }
    at_.clear();
    const Path seen = shadow_.seen_as(target);
    kernel_agrees_ = kernel_agrees_ && seen == target;
    rest_.insert(0, seen);
  }

  void step(const std::string& name) {
    if (name == "..") at_.erase(std::min(at_.rfind('/'), at_.size()));
    if (name == "." || name == "..") return;
    const Path next = at_ + "/" + name;
    if (next == "/proc") return enter_proc();
    const std::string place = shadow_.to_walk_through(next);
    const std::uint32_t type = type_of(place);
    const int error = errno;
    shadow_.on_look(next, type == 0);
    const bool is_last = rest_.find_first_not_of('/') == std::string::npos;
    kernel_agrees_ = kernel_agrees_ && place == next;
    if (type == S_IFLNK && (!is_last || lookup_.follows_link)) return go_on_with(target_of(place));
    if (!is_last && type != S_IFDIR) throw Refusal{type == 0 ? error : ENOTDIR};
    at_ = next;
  }

  void enter_proc() {
    const std::string target = way_out_of_proc(lookup_, rest_);
    at_ = "/proc" + rest_;
    rest_.clear();
    if (target.empty()) return;
    kernel_agrees_ = false;
    go_on_with('/' + shadow_.name_of(target));
  }

  const Shadow& shadow_;
  const Lookup& lookup_;
  Path at_;
  std::string rest_;
  bool kernel_agrees_ = true;
  int links_ = 0;
};

}  // namespace

Resolved resolve(const Shadow& shadow, const Lookup& lookup) {
  return Walk(shadow, lookup).to_the_end();
}

}  // namespace allocsim::sandbox
